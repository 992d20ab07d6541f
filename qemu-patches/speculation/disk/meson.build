# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'commands.c',
  'disk.c',
  'filter.c',
  'flush.c',
  'image-io.c',
  'image.c',
  'inspect.c',
  'location.c',
  'marks.c',
  'park.c',
  'receive.c',
  'recovery.c',
  'report.c',
  'session.c',
  'stream.c',
))
