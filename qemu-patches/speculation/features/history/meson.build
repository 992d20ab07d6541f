# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'commands.c',
  'history.c',
))

subdir('archive')
subdir('disks')
subdir('forks')
subdir('keep')
