# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'guard.c',
  'seal.c',
  'table.c',
  'view.c',
))
