#!/bin/sh
# SPDX-License-Identifier: GPL-2.0-or-later
# embed.sh OBJECT: prints a BPF object, without its DWARF, as a C string.
set -eu

stripped=$(mktemp)
trap 'rm -f "$stripped"' EXIT
PATH=$PATH:/usr/sbin:/sbin bpftool gen object "$stripped" "$1"
echo 'static const char tracker_object[] __attribute__((aligned(8))) ='
od -An -v -tx1 -w32 "$stripped" | sed 's/ /\\x/g; s/.*/"&"/'
echo ';'
