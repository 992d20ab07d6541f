# SPDX-License-Identifier: GPL-2.0-or-later

core = static_library(
  'speculation-core',
  speculation_core_files,
  include_directories: include_directories('../../qemu-patches'),
  dependencies: speculation_core_deps,
)

sim_storage = static_library(
  'sim-storage',
  'sim-storage.c',
  include_directories: include_directories('../../qemu-patches'),
  dependencies: speculation_core_deps,
)

foreach name : [
  'classify',
  'extent-map',
  'flows',
  'flush-choice',
  'gate',
  'hints',
  'history',
  'journal',
  'journal-cuts',
  'journal-files',
  'journal-reader',
  'layers',
  'mount-marks',
  'rules',
  'stale-flows',
  'stream',
]
  test(
    name,
    executable(
      'test-' + name,
      'test-' + name + '.c',
      include_directories: include_directories('../../qemu-patches'),
      link_with: [core, sim_storage],
      dependencies: speculation_core_deps,
    ),
    protocol: 'tap',
    timeout: 300,
  )
endforeach
