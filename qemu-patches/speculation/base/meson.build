# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'blockers.c',
  'clock.c',
  'config.c',
  'controller-link.c',
  'participants.c',
  'wait.c',
))
