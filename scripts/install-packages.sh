#!/bin/bash
# SPDX-License-Identifier: GPL-2.0-or-later
# install-packages.sh LIST: installs what is missing of packages/LIST.txt.
source "$(dirname "$0")/common.sh"

list=$root/scripts/packages/${1:?usage: install-packages.sh LIST}.txt

if ! command -v apt-get >/dev/null; then
    say "no apt here: assuming that the equivalents of $list are installed"
    exit
fi

# A package also counts as installed when another one provides its name.
installed() {
    dpkg-query --show --showformat='${db:Status-Status} ${Package} ${Provides}\n' |
        sed -n 's/^installed //p' | tr -s ' ,' '\n' | sort -u
}

mapfile -t missing < <(comm -23 <(sed '/^#/d; /^$/d' "$list" | sort -u) <(installed))
((${#missing[@]})) || exit 0

apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600)
if ((EUID != 0)); then
    command -v sudo >/dev/null ||
        die "packages are missing and there is no sudo. As root, run: apt-get install ${missing[*]}"
    apt=(sudo "${apt[@]}")
fi

say "installing ${missing[*]}"
mkdir -p "$build"
# One unreachable third-party repository fails the update, but not the install.
"${apt[@]}" update >"$build/apt-update.log" 2>&1 ||
    say "apt-get update had errors (see $build/apt-update.log); trying anyway"
quietly "$build/apt.log" "${apt[@]}" install --yes --no-install-recommends "${missing[@]}" ||
    die "apt could not install ${missing[*]}. Mend the error above and run make again."
