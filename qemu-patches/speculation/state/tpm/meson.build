# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'image.c',
  'swtpm.c',
  'tpm.c',
))
