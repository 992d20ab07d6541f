# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'backend.c',
  'background.c',
  'blocks.c',
  'hot-pages.c',
  'huge-pages.c',
  'map.c',
  'module.c',
  'portable.c',
  'remap.c',
))

specific_ss.add(when: 'CONFIG_SYSTEM_ONLY', if_true: files(
  'dirty-log.c',
  'prefault.c',
))
