#!/bin/sh
# SPDX-License-Identifier: GPL-2.0-or-later
# build-image.sh IMAGE SUITE MIRROR PACKAGES: fills the file IMAGE with Debian. Needs root.
set -eu
image=$1 suite=$2 mirror=$3 packages=$4
PATH=$PATH:/usr/sbin:/sbin

root=$(mktemp -d /var/tmp/specvm-debian.XXXXXX)
trap 'rm -rf --one-file-system "$root"' EXIT
trap 'exit 1' HUP INT TERM
chmod 755 "$root"

# The mirror may need the host's proxy and other settings for downloads.
apt_options=$(apt-config dump Acquire | grep -iE 'proxy|check-' || true)

LC_ALL=C.UTF-8 mmdebstrap --mode=root --variant=apt --architectures=amd64 --include="$packages" \
    --aptopt="${apt_options:-Acquire::Retries \"3\";}" \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    "$suite" "$root" ${mirror:+"$mirror"}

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
