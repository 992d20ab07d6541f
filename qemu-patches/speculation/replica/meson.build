# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(files(
  'capture.c',
  'epochs.c',
  'first-sync.c',
  'hello.c',
  'link.c',
  'machine-state.c',
  'past.c',
  'primary.c',
  'ram-stream.c',
  'receiver.c',
  'replica.c',
  'resume.c',
  'sender.c',
  'standby.c',
  'tls-key.c',
  'transport.c',
), gnutls)
