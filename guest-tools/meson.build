# SPDX-License-Identifier: GPL-2.0-or-later
# What runs in a guest. The driver is only installed as source, for DKMS.

project(
  'specvm-guest-tools',
  'c',
  version: '0.1.0',
  license: 'GPL-2.0-or-later',
  meson_version: '>=1.0',
  default_options: ['c_std=gnu11', 'prefix=/usr', 'warning_level=2'],
)

add_project_arguments('-D_GNU_SOURCE', '-Wno-unused-parameter', language: 'c')

guest_includes = include_directories('include')
libbpf = dependency('libbpf', version: '>=1.1')
libmount = dependency('mount')
systemd_unit_dir = get_option('prefix') / 'lib/systemd/system'

# dh_dkms adds dkms.conf.
dkms_dir = get_option('prefix') / 'src/specvm-' + meson.project_version()
foreach folder : ['driver', 'include']
  install_subdir(
    folder,
    install_dir: dkms_dir,
    strip_directory: true,
    exclude_files: ['.clang-format', 'dkms.conf'],
  )
endforeach

subdir('agent')
subdir('tracker')
subdir('lib')
subdir('cli')
