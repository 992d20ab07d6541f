# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'address.c',
  'check.c',
  'cipher.c',
  'flag.c',
  'image-io.c',
  'image.c',
  'nbd-unflushed.c',
))
