# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'commands.c',
  'replica.c',
))

subdir('contents')
subdir('link')
subdir('primary')
subdir('session')
subdir('standby')
