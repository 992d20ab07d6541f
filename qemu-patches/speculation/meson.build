# SPDX-License-Identifier: GPL-2.0-or-later

# For QEMU's tools and tests, which link some of the files with hooks.
stub_ss.add(files('stubs.c'))

if not have_system
  subdir_done()
endif

subdir('core')
system_ss.add(speculation_core_files, speculation_core_deps)

system_ss.add(files(
  'admit.c',
  'monitor.c',
  'object.c',
  'qmp.c',
  'sanitizers.c',
))

subdir('base')
subdir('channels')
subdir('features')
subdir('gate')
subdir('state')
subdir('timeline')
