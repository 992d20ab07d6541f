# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'call-memory.c',
  'calls.c',
  'controller.c',
  'predict.c',
  'questions.c',
))
