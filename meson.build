# SPDX-License-Identifier: GPL-2.0-or-later
# Builds the patched QEMU, and core/ on its own for the unit tests.
# The options below are for those tests: QEMU is configured by its own script.

project(
  'specvm',
  'c',
  license: 'GPL-2.0-or-later',
  meson_version: '>=1.5',
  default_options: [
    'c_std=gnu11',
    'optimization=1',
    'warning_level=2',
    'werror=true',
    'b_sanitize=address,undefined',
  ],
)

add_project_arguments(
  '-D_GNU_SOURCE',
  '-fno-sanitize-recover=all',
  '-Wno-unused-parameter',
  language: 'c',
)

build_qemu = find_program('scripts/build-qemu.sh')
run_target('qemu', command: [build_qemu])
run_target('qemu-sanitized', command: [build_qemu, '--sanitize'])

subdir('qemu-patches/core')
subdir('tests/core')
