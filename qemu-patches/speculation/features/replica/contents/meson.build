# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'addresses.c',
  'machine-state.c',
  'media.c',
  'ram-stream.c',
))
