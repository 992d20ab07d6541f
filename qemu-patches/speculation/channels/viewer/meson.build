# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(pixman, files(
  'frame.c',
  'gpu-pixels.c',
  'gpu-state.c',
  'indicators.c',
  'screen.c',
  'sound.c',
))
