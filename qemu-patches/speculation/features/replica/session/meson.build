# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'baseline.c',
  'hello.c',
  'pair-file.c',
  'resume.c',
  'status.c',
))
