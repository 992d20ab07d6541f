# SPDX-License-Identifier: GPL-2.0-or-later
# Read by both QEMU's Meson project and the top-level one.

speculation_core_files = files(
  'disk-queue.c',
  'early-flows.c',
  'epoch-encode.c',
  'epoch-receive.c',
  'extent-map.c',
  'flow-gate.c',
  'gate.c',
  'hint-table.c',
  'journal-apply.c',
  'journal-file.c',
  'journal-format.c',
  'journal-marker.c',
  'journal-read.c',
  'journal-scan.c',
  'journal-session.c',
  'journal-stream.c',
  'journal-sync.c',
  'journal-write-back.c',
  'journal.c',
  'layers.c',
  'mount-marks.c',
  'page-delta.c',
  'page-pool.c',
  'segment.c',
  'stream.c',
)
speculation_core_deps = [
  dependency('glib-2.0'),
  dependency('libxxhash'),
  dependency('libzstd'),
]
