# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'filter.c',
  'flush.c',
  'observers.c',
  'park.c',
))
