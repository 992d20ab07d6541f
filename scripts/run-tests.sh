#!/bin/bash
# SPDX-License-Identifier: GPL-2.0-or-later
# run-tests.sh MARKS [OPTION...]: runs those product tests, the ones marked "root" as root.
source "$(dirname "$0")/common.sh"

marks=${1:?usage: run-tests.sh MARKS [OPTION...]}
shift
pytest=("$build/venv/bin/python3" -m pytest)
cd "$root"
((EUID != 0)) || exec "${pytest[@]}" -m "$marks" "$@"

# pytest's status if it selects nothing, which is fine for one of the two parts.
nothing=5 ours=0 roots=0
"${pytest[@]}" -m "($marks) and not root" "$@" || ours=$?

say "running the tests with libvirt hosts through sudo"
# Root gets a cache of its own, and leaves no file in the checkout.
mapfile -t settings < <(env | grep '^SPECVM_' | grep -v '^SPECVM_CACHE=')
sudo -H env "PATH=$PATH" PYTHONDONTWRITEBYTECODE=1 "${settings[@]}" \
    "${pytest[@]}" -o 'cache_dir=~/.cache/specvm/pytest' \
    -m "($marks) and root" "$@" || roots=$?

((ours != nothing)) || exit "$roots"
((ours == 0)) || exit "$ours"
((roots == nothing)) || exit "$roots"
