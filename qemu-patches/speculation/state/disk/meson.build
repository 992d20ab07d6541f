# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'cipher.c',
  'commands.c',
  'disk.c',
  'filter.c',
  'flag.c',
  'flush.c',
  'freeze.c',
  'image-io.c',
  'image.c',
  'inspect.c',
  'location.c',
  'marks.c',
  'nbd-unflushed.c',
  'park.c',
  'receive.c',
  'recovery.c',
  'report.c',
  'session-start.c',
  'session.c',
  'stream.c',
))
