#!/bin/bash
# SPDX-License-Identifier: GPL-2.0-or-later
# build-qemu.sh [--sanitize | --stock]: patches, configures and builds QEMU.
#
#   build/qemu/src      QEMU's source with the series applied and our files linked in
#   build/qemu/obj      QEMU's build folder
#   build/qemu/install  the binary and its firmware; can be copied anywhere
#
# --sanitize uses build/qemu-sanitized instead, with ASan and UBSan.
# --stock uses build/qemu-stock, with nothing of ours and no network disks.
source "$(dirname "$0")/common.sh"

features=(tcg kvm slirp linux-aio linux-io-uring zstd pixman png vnc spice spice-protocol tpm
    vhost-kernel vhost-net vhost-user seccomp gnutls attr cap-ng numa usb-redir malloc-trim
    virtfs avx2 avx512bw)
options=(--python="$build/venv/bin/python3" --cc="ccache gcc" --target-list=x86_64-softmmu
    --without-default-features --disable-download --disable-install-blobs --disable-docs
    --disable-debug-info --extra-cflags=-g1 --disable-werror --disable-fdt
    "${features[@]/#/--enable-}")

case ${1:-} in
'') name=qemu ;;
--sanitize)
    name=qemu-sanitized
    options+=(--enable-asan --enable-ubsan)
    ;;
--stock) name=qemu-stock ;;
*) die "usage: build-qemu.sh [--sanitize | --stock]" ;;
esac
top=$build/$name
ours=$root/qemu-patches/speculation
patches=("$series"/*.patch)
schemas=("$ours"/qapi/*.json)
if [[ $name == qemu-stock ]]; then
    patches=() schemas=()
else
    options+=(--enable-modules --enable-rbd --enable-libiscsi --libdir=lib)
fi

# With paths relative to $top, all checkouts share one set of compiled objects.
export CCACHE_DIR=$cache/ccache CCACHE_BASEDIR=$top CCACHE_NOHASHDIR=1

# Debian's source has no prebuilt files; stop QEMU's build from asking for two kinds.
allow_missing_blobs() {
    local tree=$1
    [[ -e $tree/pc-bios/edk2-x86_64-code.fd.bz2 ]] ||
        sed -i 's/^if unpack_edk2_blobs$/if false/' "$tree/pc-bios/meson.build"
    compgen -G "$tree/python/wheels/pycotap*" >/dev/null ||
        sed -i '/^pycotap /d' "$tree/pythondeps.toml"
}

# Patches a fresh copy and takes over only the files that differ, so that the
# others keep their times and are not compiled again.
update_source() {
    local source fresh=$top/fresh key file
    source=$("$root/scripts/qemu-source.sh")
    key=$({
        find "$source/" -name .git -prune -o -type f -printf '%p %s %T@\n'
        cat /dev/null "${patches[@]}"
        echo "${schemas[@]}"
    } | digest)
    ! is_current "$top/src.stamp" "$key" || return 0

    say "applying ${#patches[@]} patches to QEMU $(<"$source/VERSION")"
    rm -rf "$fresh" "$top/src.stamp"
    copy_source "$source" "$fresh"
    allow_missing_blobs "$fresh"
    for file in "${patches[@]}"; do
        quietly "$top/patch.log" patch --directory="$fresh" --strip=1 --force --fuzz=0 \
            --no-backup-if-mismatch --input="$file" ||
            die "${file#"$root"/} does not apply to $source. See docs/series.md."
    done
    ((${#patches[@]} == 0)) || ln --symbolic --relative "$ours" "$fresh/"
    for file in "${schemas[@]}"; do
        ln --symbolic --relative "$file" "$fresh/qapi/"
    done
    rsync --recursive --links --perms --checksum --delete --exclude=__pycache__ "$fresh/" "$top/src/"
    rm -rf "$fresh"
    echo "$key" >"$top/src.stamp"
}

configure() {
    local key
    key=$(echo "${options[@]}" | cat - "$build/venv/python.stamp" "$top/src/configure" | digest)
    ! is_current "$top/obj/configure.stamp" "$key" || return 0

    say "configuring QEMU"
    rm -rf "$top/obj"
    mkdir "$top/obj"
    (cd "$top/obj" && quietly ../configure.log ../src/configure "${options[@]}") ||
        die "QEMU's configure failed; all of its output is in $top/configure.log"
    echo "$key" >"$top/obj/configure.stamp"
}

# QEMU looks for its data in qemu-bundle/ beside its real path, so the binary
# needs no wrapper and no -L. rsync replaces files by renaming: running VMs are safe.
install_binary() {
    local data=$top/install/qemu-bundle/usr/local/share/qemu folder firmware=()
    # Of two files with one name, rsync takes the first.
    for folder in "$top/src/pc-bios" /usr/share/seabios /usr/lib/ipxe/qemu /usr/share/qemu; do
        firmware+=("$folder"/{bios,vgabios,kvmvapic,linuxboot,multiboot,pvh}*.bin)
        firmware+=("$folder"/{efi-,pxe-,qboot}*.rom)
    done
    mkdir -p "$data/keymaps" "$build/bin"
    rsync --copy-links --times "${firmware[@]}" "$data/"
    rsync --times --exclude=meson.build "$top"/src/pc-bios/keymaps/* "$data/keymaps/"
    [[ -f $data/bios-256k.bin ]] ||
        die "found no PC firmware. Install SeaBIOS, or name a release tarball in QEMU_SOURCE."
    if [[ -n ${patches:-} ]]; then
        rsync --times --mkpath --modify-window=-1 "$top"/obj/block-*.so \
            "$top/install/qemu-bundle/usr/local/lib/qemu/"
    fi
    rsync --times --perms --modify-window=-1 "$top/obj/qemu-system-x86_64" "$top/install/specvm-qemu"
    ln -sfn "../$name/install/specvm-qemu" "$build/bin/specvm-$name"
}

[[ $root != *[[:space:]:]* ]] ||
    die "QEMU cannot be built in '$root', a path with a space or colon. Move the checkout."
lock "$top/lock"
update_source
configure
ninja -C "$top/obj" qemu-system-x86_64 ${patches:+modules}
install_binary
say "built build/bin/specvm-$name"
