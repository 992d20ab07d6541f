# SPDX-License-Identifier: GPL-2.0-or-later

system_ss.add(gnutls, files(
  'addresses.c',
  'capture.c',
  'description.c',
  'epochs.c',
  'first-sync.c',
  'hello.c',
  'link.c',
  'machine-state.c',
  'past.c',
  'primary.c',
  'properties.c',
  'ram-stream.c',
  'receiver.c',
  'replica.c',
  'resume.c',
  'same-vm.c',
  'sender.c',
  'standby.c',
  'tls-key.c',
  'transport.c',
))

specific_ss.add(when: 'CONFIG_SYSTEM_ONLY', if_true: files('cpu-model.c'))
