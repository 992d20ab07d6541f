# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'receiver.c',
  'standby.c',
  'target.c',
))
