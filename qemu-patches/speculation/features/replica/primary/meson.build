# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'capture.c',
  'courtesy.c',
  'dial.c',
  'epochs.c',
  'first-sync.c',
  'primary.c',
  'resize.c',
  'sender.c',
))
