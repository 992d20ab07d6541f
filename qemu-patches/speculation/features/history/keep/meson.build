# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'head.c',
  'keep.c',
  'replace.c',
  'rewind.c',
  'schedule.c',
  'source.c',
  'unkept.c',
))
