# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'block-set.c',
  'changes.c',
  'compare.c',
  'pass.c',
  'stamps.c',
  'tap.c',
))
