# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'checkpoint.c',
  'encoding.c',
  'explicit.c',
  'open.c',
  'pacer.c',
))
