# SPDX-License-Identifier: GPL-2.0-or-later

executable(
  'specvm-guest',
  'main.c',
  'predict.c',
  include_directories: guest_includes,
  dependencies: [tracker, mount_list, builtin_library],
  install: true,
)
install_man('specvm-guest.8')
