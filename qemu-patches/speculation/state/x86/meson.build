# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'catch-up.c',
  'clocks.c',
))

specific_ss.add(when: 'CONFIG_SYSTEM_ONLY', if_true: files('vcpus.c', 'x86.c'))
