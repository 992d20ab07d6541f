# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'channels.c',
  'input-log.c',
  'items.c',
  'observers.c',
  'output.c',
  'query.c',
  'release.c',
  'shortcut.c',
  'sources.c',
))
