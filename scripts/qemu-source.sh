#!/bin/bash
# SPDX-License-Identifier: GPL-2.0-or-later
# Prints the path of an unpatched QEMU tree, fetching it into the cache if need be.
# In order: QEMU_SOURCE, Debian's source package, QEMU's release tarball.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

qemu_series=10.0
# Debian drops old point releases, so only the suite that carries the series is fixed.
debian_suite=trixie
debian_keyring=/usr/share/keyrings/debian-archive-keyring.gpg
release=10.0.13
release_site=https://download.qemu.org
release_signer=CEACC9E15534EBABB82D3FA03353C9CEF108B584
release_key=https://keys.openpgp.org/vks/v1/by-fingerprint/$release_signer

check_tree() {
    local tree=$1 origin=$2
    [[ -f $tree/VERSION && -f $tree/configure ]] ||
        die "$origin holds no QEMU source. Name a QEMU $qemu_series.x tree or tarball in QEMU_SOURCE."
    [[ $(<"$tree/VERSION") == "$qemu_series".* ]] ||
        die "$origin is QEMU $(<"$tree/VERSION"), but the patches are for $qemu_series.x. Name that in QEMU_SOURCE."
}

# unpack TARBALL: into $work/tree.
unpack() {
    mkdir "$work/tree"
    tar --extract --no-same-owner --strip-components=1 --file="$1" --directory="$work/tree" ||
        die "cannot unpack $1. Name a QEMU $qemu_series.x tree or tarball in QEMU_SOURCE."
    check_tree "$work/tree" "$1"
}

# Debian strips the BIOS from the source. The host's own may be too old for this
# QEMU: Debian 12's stalls for half a minute on every AHCI disk.
restore_bios() {
    dpkg-deb --extract "$work"/seabios_*.deb "$work/seabios"
    cp --dereference "$work"/seabios/usr/share/seabios/*.bin "$work/tree/pc-bios/"
}

debian_mirror() {
    # shellcheck disable=SC2016
    apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p
}

# Downloads into $work. apt checks the archive's signature and the files' hashes.
download_from_debian() {
    local mirror
    command -v apt-get >/dev/null && [[ -f $debian_keyring ]] || return 1
    mirror=$(debian_mirror)
    [[ $mirror ]] || return 1
    say "fetching QEMU from Debian $debian_suite's source package"
    mkdir -p "$work"/apt/{lists/partial,cache,empty}
    printf '%s\n' {deb,deb-src}" [signed-by=$debian_keyring] $mirror $debian_suite main" \
        >"$work/apt/sources.list"
    local apt=(apt-get -qq -o "Dir::State=$work/apt" -o "Dir::Cache=$work/apt/cache"
        -o "Dir::Etc::SourceList=$work/apt/sources.list" -o "Dir::Etc::SourceParts=$work/apt/empty"
        -o Dir::State::status=/dev/null -o Acquire::Languages=none -o "APT::Sandbox::User=$(id -un)"
        -o APT::Get::AllowUnauthenticated=false -o Acquire::AllowInsecureRepositories=false)
    quietly "$work/apt.log" "${apt[@]}" update --error-on=any &&
        (cd "$work" && quietly apt.log "${apt[@]}" source --download-only --only-source qemu) &&
        (cd "$work" && quietly apt.log "${apt[@]}" download seabios) &&
        mv "$work"/qemu_"$qemu_series".*.orig.tar.xz "$work/qemu.tar.xz" 2>/dev/null
}

# Downloads into $work. The key server is not trusted: the fingerprint decides.
download_release() {
    local url=$release_site/qemu-$release.tar.xz status
    say "fetching $url"
    curl --fail --location --silent --show-error --fail-early --connect-timeout 20 --retry 2 \
        --output "$work/key.asc" "$release_key" \
        --output "$work/qemu.sig" "$url.sig" \
        --output "$work/qemu.tar.xz" "$url" ||
        die "cannot download QEMU. Get QEMU $qemu_series.x yourself and name the tree or tarball in QEMU_SOURCE."
    gpg --homedir "$work" --quiet --dearmor <"$work/key.asc" >"$work/key.gpg"
    # Not the exit status: a release stays good after the key that signed it expires.
    status=$(gpgv --homedir "$work" --keyring "$work/key.gpg" --status-fd 1 \
        "$work/qemu.sig" "$work/qemu.tar.xz" 2>/dev/null) || true
    if ! grep -q "^\[GNUPG:\] VALIDSIG .* $release_signer\$" <<<"$status" ||
        grep -q '^\[GNUPG:\] REVKEYSIG' <<<"$status"; then
        die "$url is not signed by QEMU's release key $release_signer, and was discarded. Try again, or set QEMU_SOURCE."
    fi
}

main() {
    local given=${QEMU_SOURCE:-} tree=$cache/source/qemu-$qemu_series-$debian_suite
    if [[ $given ]]; then
        given=$(cd "$root" && realpath -m -- "$given")
        if [[ -d $given ]]; then
            check_tree "$given" "QEMU_SOURCE=$given"
            echo "$given"
            return
        fi
        [[ -f $given ]] ||
            die "QEMU_SOURCE=$given does not exist. Name a QEMU $qemu_series.x tree or tarball, or unset it."
        tree=$cache/source/qemu-$(digest <"$given")
    fi

    lock "$tree.lock"
    if [[ ! -d $tree ]]; then
        work=$tree.partial
        rm -rf "$work"
        mkdir "$work"
        trap 'rm -rf "$work"' EXIT
        if [[ $given ]]; then
            unpack "$given"
        elif download_from_debian; then
            unpack "$work/qemu.tar.xz"
            restore_bios
        else
            say "QEMU $qemu_series.x is not to be had from a Debian mirror of this machine"
            download_release
            unpack "$work/qemu.tar.xz"
        fi
        mv "$work/tree" "$tree"
    fi
    echo "$tree"
}

# The tests source this file to point it at a release site of their own.
[[ ${BASH_SOURCE[0]} != "$0" ]] || main
