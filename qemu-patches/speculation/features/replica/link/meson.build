# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(gnutls, files(
  'link.c',
  'tls-key.c',
  'transport.c',
))
