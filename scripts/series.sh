#!/bin/bash
# SPDX-License-Identifier: GPL-2.0-or-later
# Edits qemu-patches/series as commits in a git tree of QEMU, build/series.
#
#   series.sh import   makes the tree: QEMU, tagged "base", and one commit a patch
#   series.sh export   writes the commits after "base" back as patches
#
# A commit's "Patch: NAME" trailer names its file. A commit without one gets the
# number after the patch before it.
source "$(dirname "$0")/common.sh"

tree=$build/series

# The user's git settings must not change how a patch looks.
in_tree() {
    GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1 git -C "$tree" "$@"
}

commit() {
    in_tree -c user.name=specvm -c user.email=specvm@localhost commit --quiet "$@"
}

# Prints the message of a patch file, with or without mail headers.
message_of() {
    sed -n '/^---$/q; /^diff /q; /^--- /q; p' "$1" |
        sed -E '1,/^$/ { /^(From |From:|Date:)/d; s/^Subject: (\[PATCH[^]]*\] )?//; }'
}

import_series() {
    local source file failed=()
    [[ ! -e $tree ]] || die "$tree exists. Export what you need from it, then remove it."
    source=$("$root/scripts/qemu-source.sh")
    mkdir -p "$tree"
    copy_source "$source" "$tree"
    in_tree init --quiet --initial-branch=series
    in_tree config gc.auto 0
    in_tree add --all --force 2>/dev/null
    commit --message="QEMU $(<"$source/VERSION")"
    in_tree tag base
    for file in "$series"/*.patch; do
        patch --directory="$tree" --strip=1 --force --merge --quiet --no-backup-if-mismatch \
            --input="$file" || failed+=("${file##*/}")
        in_tree add --all --force
        message_of "$file" | commit --allow-empty --file=- --trailer="Patch: ${file##*/}"
    done
    ((${#failed[@]} == 0)) ||
        die "committed with conflict markers: ${failed[*]}. Mend them with 'git rebase -i base' in $tree."
    say "the series is in $tree; commit there, then run: scripts/series.sh export"
}

print_patch() {
    in_tree log -1 --format='Subject: [PATCH] %s%n%n%b' "$1" | sed '/^Patch: /d' | git stripspace
    echo ---
    in_tree diff "$1^" "$1" | sed '/^index /d'
}

export_series() {
    local out=$build/series.new commit name number=0
    [[ -d $tree/.git ]] || die "there is no $tree. Run: scripts/series.sh import"
    if [[ $(in_tree status --porcelain) ]] || ! in_tree symbolic-ref --quiet HEAD >/dev/null; then
        die "$tree has uncommitted changes or a rebase under way. Finish that first."
    fi
    rm -rf "$out"
    mkdir -p "$out" "$series"
    for commit in $(in_tree rev-list --reverse base..HEAD); do
        name=$(in_tree log -1 --format=%b "$commit" | sed -n '/^Patch: / { s///p; q; }')
        [[ $name ]] ||
            name=$(printf %04d $((number + 1)))-$(in_tree log -1 --format=%f "$commit" | cut -c1-52).patch
        [[ $name =~ ^([0-9]{4})-[^/]+\.patch$ && $((10#${BASH_REMATCH[1]})) -gt $number ]] ||
            die "'$name' is not NNNN-name.patch with a number above $number. Mend its commit's Patch: trailer."
        number=$((10#${BASH_REMATCH[1]}))
        print_patch "$commit" >"$out/$name"
    done
    rsync --recursive --checksum --delete --include='*.patch' --exclude='*' \
        --out-format='changed: %n' "$out/" "$series/"
    rm -rf "$out"
}

case ${1:-} in
import) import_series ;;
export) export_series ;;
*) die "usage: series.sh import|export" ;;
esac
