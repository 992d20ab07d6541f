# SPDX-License-Identifier: GPL-2.0-or-later

multiarch = run_command(meson.get_compiler('c').cmd_array(), '-print-multiarch', check: true)

tracker_object = custom_target(
  input: 'bpf/tracker.bpf.c',
  output: 'tracker.bpf.o',
  depfile: 'tracker.bpf.d',
  command: [
    find_program('clang'),
    '@' + meson.current_source_dir() / 'bpf/compile_flags.txt',
    '-ffile-prefix-map=' + meson.project_source_root() + '=.',
    '-I' + meson.current_source_dir(),
    '-I' + meson.project_source_root() / 'include',
    '-idirafter', '/usr/include' / multiarch.stdout().strip(),
    '-MD', '-MF', '@DEPFILE@',
    '-c', '@INPUT@',
    '-o', '@OUTPUT@',
  ],
)

# A generated header, so that whatever includes the object is rebuilt with it.
tracker_bytes = custom_target(
  input: tracker_object,
  output: 'tracker-object.h',
  command: [find_program('embed.sh'), '@INPUT@'],
  capture: true,
)

tracker = declare_dependency(
  sources: [files('device.c', 'inspect.c', 'load.c', 'report.c', 'story.c'), tracker_bytes],
  include_directories: '.',
  dependencies: libbpf,
)

install_data('specvm-tracker.service', install_dir: systemd_unit_dir)
