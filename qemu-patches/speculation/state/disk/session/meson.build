# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'guard.c',
  'inspect.c',
  'location.c',
  'recovery.c',
  'report.c',
  'session.c',
  'start.c',
))
