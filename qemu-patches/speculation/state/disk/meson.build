# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'commands.c',
  'disk.c',
  'freeze.c',
  'marks.c',
  'put.c',
  'receive.c',
  'stream.c',
))

subdir('copy')
subdir('filter')
subdir('image')
subdir('session')
