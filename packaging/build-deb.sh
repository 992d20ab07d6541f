#!/bin/bash
# SPDX-License-Identifier: GPL-2.0-or-later
# build-deb.sh [FOLDER]: packs the build for this release of Debian, by default into build/dist.
source "$(dirname "$0")/../scripts/common.sh"

output=$(realpath -m "${1:-$build/dist}")
python=$build/venv/bin/python3
command -v dpkg-shlibdeps >/dev/null || die "a .deb needs dpkg-dev. Use 'make install' here."
interpreter=$(realpath "$python")
python_package=$(dpkg-query --search "$interpreter" 2>/dev/null) ||
    die "$interpreter is from no package. Build with SPECVM_PYTHON=/usr/bin/python3."
python_package=${python_package%%:*}

umask 022
work=$(mktemp -d "$build/deb.XXXXXX")
trap 'rm -rf "$work"' EXIT
tree=$work/debian/specvm
PREFIX=/usr DESTDIR=$tree quietly "$work/log" "$python" "$root/packaging/install.py"

# What Debian does its own way.
mapfile -t drivers < <(find "$tree/usr/lib/specvm/qemu-bundle" -name 'block-*.so')
strip --remove-section=.comment "$tree/usr/lib/specvm/specvm-qemu"
strip --remove-section=.comment --strip-unneeded "${drivers[@]}"
gzip -9n "$tree"/usr/share/man/man1/*
mv "$tree"/usr/share/zsh/{site-functions,vendor-completions}
rm "$tree/usr/share/doc/specvm/LICENSE"
install --mode=644 "$root/packaging/debian/copyright" "$tree/usr/share/doc/specvm/"
install -D --target-directory="$tree/DEBIAN" "$root"/packaging/debian/{postinst,prerm,postrm}

cd "$work"
touch debian/control
# QEMU loads the drivers of Ceph and iSCSI on demand, and runs without their libraries.
libraries=$(dpkg-shlibdeps -O --warnings=0 "$tree"/usr/lib/specvm/{specvm-qemu,python/libvirtmod*.so} \
    -dRecommends "${drivers[@]}")
field() { sed -n "s/^shlibs:$1=//p" <<<"$libraries"; }
version=$("$python" -c 'from importlib.metadata import version; print(version("specvm"))')
# So that apt takes the build of a later commit for an upgrade.
if commit=$(git -C "$root" log -1 --format='%ct.%h' 2>/dev/null); then
    version+=+git$commit
fi
control=$(<"$root/packaging/debian/control.in")
control=${control/@VERSION@/$version}
control=${control/@ARCHITECTURE@/$(dpkg --print-architecture)}
control=${control/@MAINTAINER@/"${DEBFULLNAME:-specvm} <${DEBEMAIL:-root@localhost}>"}
control=${control/@SIZE@/$(du --summarize --apparent-size -k "$tree/usr" | cut -f1)}
control=${control/@DEPENDS@/"$(field Depends), ${python_package%-minimal}"}
control=${control/@RECOMMENDS@/"$(field Recommends)"}
echo "$control" >"$tree/DEBIAN/control"
(cd "$tree" && find usr -type f -print0 | sort -z | xargs -0 md5sum >DEBIAN/md5sums)

mkdir -p "$output"
rm -f "$output"/specvm_*.deb
dpkg-deb --root-owner-group -Zzstd --build "$tree" "$output" >/dev/null
say "built $(echo "$output"/specvm_*.deb)"
