# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'nic.c',
  'nowhere.c',
  'packets.c',
  'stale.c',
  'vhost.c',
))
