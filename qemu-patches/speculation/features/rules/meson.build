# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'connections.c',
  'packets.c',
  'policy.c',
  'schema.c',
))
