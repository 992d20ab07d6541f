#!/bin/sh
# SPDX-License-Identifier: GPL-2.0-or-later
# What fsck(8) runs for an fstab line of type xsync: the checker of the file system below.
set -eu
PATH=$PATH:/usr/sbin:/sbin

device=
for device; do :; done
if ! type=$(blkid --probe --output value --match-tag TYPE -- "$device") || [ -z "$type" ]; then
    echo "fsck.xsync: found no file system on '$device'. Name the device last." >&2
    exit 8
fi
exec "fsck.$type" "$@"
