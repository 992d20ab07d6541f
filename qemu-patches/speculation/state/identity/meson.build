# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'description.c',
  'properties.c',
  'same-vm.c',
))

specific_ss.add(when: 'CONFIG_SYSTEM_ONLY', if_true: files('cpu-model.c'))
