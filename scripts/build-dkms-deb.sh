#!/bin/bash
# SPDX-License-Identifier: GPL-2.0-or-later
# build-dkms-deb.sh guest-tools|kvm-module [FOLDER]: builds that package, by default into build/deb.
source "$(dirname "$0")/common.sh"

part=${1:?usage: build-dkms-deb.sh guest-tools|kvm-module [FOLDER]}
out=${2:-$build/deb}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# dpkg-buildpackage writes into the source, and beside it.
cp -r "$root/$part" "$work/source"
(cd "$work/source" && PATH=/usr/bin:/usr/sbin:$PATH DEB_BUILD_OPTIONS="noautodbgsym ${DEB_BUILD_OPTIONS:-}" \
    quietly "$work/log" dpkg-buildpackage --build=binary --no-sign --no-pre-clean) ||
    die "the package of $part does not build. 'make guest-deb' installs what it needs."

mkdir -p "$out"
for package in "$work"/*.deb; do
    cp "$package" "$out/"
    say "built $out/${package##*/}"
done
