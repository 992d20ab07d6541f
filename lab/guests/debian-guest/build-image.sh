#!/bin/sh
# SPDX-License-Identifier: GPL-2.0-or-later
# build-image.sh IMAGE SUITE MIRROR PACKAGES: fills the file IMAGE with Debian. Needs root.
set -eu
image=$1
# shellcheck source=../bootstrap.sh
. "$(dirname "$0")/../bootstrap.sh"

echo debian >"$root/etc/hostname"
echo '127.0.0.1 localhost debian' >"$root/etc/hosts"
: >"$root/etc/resolv.conf"
rm -f "$root/etc/apt/apt.conf.d/99mmdebstrap"

# Only the host's loopback reaches this guest. Emulated TLS and JIT are slow.
for cluster in "$root"/etc/postgresql/*/main; do
    printf '%s\n' "listen_addresses = '*'" 'ssl = off' 'jit = off' >"$cluster/conf.d/lab.conf"
    printf '%s\n' 'local all all trust' 'host all all all trust' >"$cluster/pg_hba.conf"
done

# Lazy initialisation would write to the disk in the middle of a measurement.
mke2fs -q -F -t ext4 -b 4096 -L root -E lazy_itable_init=0,lazy_journal_init=0 -d "$root" "$image"
