# SPDX-License-Identifier: GPL-2.0-or-later
# Read by both QEMU's Meson project and the top-level one.

speculation_core_files = files(
  'gate.c',
  'layers.c',
  'page-pool.c',
)
speculation_core_deps = [dependency('glib-2.0')]
