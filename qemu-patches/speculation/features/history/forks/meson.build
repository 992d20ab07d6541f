# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'become.c',
  'driver.c',
  'layer.c',
  'race.c',
  'share.c',
  'start.c',
  'template.c',
  'wire.c',
))
