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
  'catch-up.c',
  'channels.c',
  'checkpoint.c',
  'connections.c',
  'controller-link.c',
  'devices.c',
  'explicit.c',
  'gate-char.c',
  'gate-events.c',
  'gate-input.c',
  'gate-net.c',
  'hot-pages.c',
  'input-log.c',
  'items.c',
  'mounts.c',
  'object.c',
  'output-query.c',
  'output.c',
  'pause.c',
  'power-button.c',
  'push-back.c',
  'qmp.c',
  'quirks.c',
  'ram-blocks.c',
  'ram-map.c',
  'ram-module.c',
  'ram-portable.c',
  'ram-upkeep.c',
  'resets.c',
  'sanitizers.c',
  'sources.c',
  'state-arrays.c',
  'wait.c',
))
specific_ss.add(when: 'CONFIG_SYSTEM_ONLY', if_true: files(
  'dirty-log.c',
  'x86.c',
))

subdir('disk')
subdir('hints')
subdir('policy')
subdir('predict')
subdir('replica')
subdir('verify')
subdir('viewer')
