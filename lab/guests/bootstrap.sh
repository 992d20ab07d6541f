# SPDX-License-Identifier: GPL-2.0-or-later
# shellcheck shell=sh
# Sourced by a script whose arguments are IMAGE SUITE MIRROR PACKAGES. Installs Debian in $root,
# a folder that is removed when that script ends.
suite=$2 mirror=$3 packages=$4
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
