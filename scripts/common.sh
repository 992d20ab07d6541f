# SPDX-License-Identifier: GPL-2.0-or-later
# Paths and helpers that every script here sources.
# shellcheck shell=bash disable=SC2034

set -euo pipefail
shopt -s nullglob inherit_errexit
# One locale for all: it decides sort order, and ccache hashes it.
unset "${!LC_@}"
export LANG=C.UTF-8

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
build=$root/build
series=$root/qemu-patches/series
# Meson runs scripts in any folder, so a relative path starts at the checkout.
cache=${SPECVM_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/specvm}
cache=$(cd "$root" && realpath -m -- "$cache")

say() {
    printf 'specvm: %s\n' "$*" >&2
}

die() {
    say "$@"
    exit 1
}

# Prints a short hash of standard input.
digest() {
    sha256sum | cut -c1-16
}

# lock FILE: waits for whoever holds FILE, then holds it until this shell ends.
lock() {
    local fd
    mkdir -p "$(dirname "$1")"
    exec {fd}>"$1"
    flock --nonblock "$fd" || {
        say "waiting for another build that holds $1"
        flock "$fd"
    }
}

# is_current STAMP KEY: whether the step that wrote STAMP had the inputs KEY.
is_current() {
    [[ -f $1 && $(<"$1") == "$2" ]]
}

# quietly LOG COMMAND...: shows the command's output only if it fails.
quietly() {
    local log=$1
    shift
    "$@" >"$log" 2>&1 || {
        tail -n 30 "$log" >&2
        return 1
    }
}

# copy_source FROM TO: copies what a build needs of a QEMU tree.
copy_source() {
    rsync --archive --no-owner --no-group --chmod=u+w --exclude=.git \
        --exclude=/build --exclude='/roms/*/' "$1/" "$2/"
}
