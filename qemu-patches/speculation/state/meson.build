# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'pause.c',
))

subdir('devices')
subdir('disk')
subdir('identity')
subdir('ram')
subdir('tpm')
subdir('x86')
