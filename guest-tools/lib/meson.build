# SPDX-License-Identifier: LGPL-2.1-or-later

library_sources = files('specvm.c')

libspecvm = shared_library(
  'specvm',
  library_sources,
  include_directories: guest_includes,
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'libspecvm.map',
  link_depends: 'libspecvm.map',
  version: meson.project_version(),
  install: true,
)
import('pkgconfig').generate(
  libspecvm,
  name: 'libspecvm',
  filebase: 'libspecvm',
  description: 'Ask the host a slow question, and go on with a predicted answer',
)
install_headers('specvm.h')
install_man('libspecvm.3')

# specvm-guest is one file that can be copied into any guest.
builtin_library = declare_dependency(sources: library_sources, include_directories: '.')
