# SPDX-License-Identifier: GPL-2.0-or-later

core = static_library(
  'speculation-core',
  speculation_core_files,
  dependencies: speculation_core_deps,
)

foreach name : [
  'gate',
  'layers',
]
  test(
    name,
    executable(
      'test-' + name,
      'test-' + name + '.c',
      include_directories: include_directories('../../qemu-patches'),
      link_with: core,
      dependencies: speculation_core_deps,
    ),
    protocol: 'tap',
    timeout: 300,
  )
endforeach
