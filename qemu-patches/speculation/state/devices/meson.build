# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'arrays.c',
  'devices.c',
  'nvme.c',
  'quirks.c',
  'resets.c',
))
