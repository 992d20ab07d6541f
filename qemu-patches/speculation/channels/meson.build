# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'char.c',
  'events.c',
  'input.c',
  'power-button.c',
  'push-back.c',
))

subdir('net')
subdir('viewer')
