#!/bin/bash
# SPDX-License-Identifier: GPL-2.0-or-later
# build-guest-deb.sh [FOLDER]: builds the guest's package into FOLDER, by default build/deb.
source "$(dirname "$0")/common.sh"

out=${1:-$build/deb}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# dpkg-buildpackage writes into the source, and beside it.
cp -r "$root/guest-tools" "$work/source"
(cd "$work/source" && PATH=/usr/bin:/usr/sbin:$PATH DEB_BUILD_OPTIONS="noautodbgsym ${DEB_BUILD_OPTIONS:-}" \
    quietly "$work/log" dpkg-buildpackage --build=binary --no-sign --no-pre-clean) ||
    die "the guest's package does not build. 'make guest-deb' installs what it needs."

mkdir -p "$out"
for package in "$work"/*.deb; do
    cp "$package" "$out/"
    say "built $out/${package##*/}"
done
