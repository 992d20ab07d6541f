# SPDX-License-Identifier: GPL-2.0-or-later

executable(
  'specvm-agent',
  'agent.c',
  include_directories: guest_includes,
  install: true,
  install_dir: get_option('sbindir'),
)
executable(
  'mount.xsync',
  'mount-xsync.c',
  'prepare.c',
  include_directories: guest_includes,
  dependencies: libmount,
  install: true,
  install_dir: get_option('sbindir'),
)
install_data('fsck.xsync.sh', rename: 'fsck.xsync', install_dir: get_option('sbindir'))
install_data('specvm-agent.service', install_dir: systemd_unit_dir)
install_data('80-specvm.rules', install_dir: 'lib/udev/rules.d')
install_man('mount.xsync.8', 'specvm-agent.8')

mount_list = declare_dependency(sources: files('list.c'), include_directories: '.')
