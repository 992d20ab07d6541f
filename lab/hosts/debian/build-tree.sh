#!/bin/sh
# SPDX-License-Identifier: GPL-2.0-or-later
# build-tree.sh FOLDER SUITE MIRROR PACKAGES: makes FOLDER the root of a Debian server. Needs root.
set -eu
tree=$1
# shellcheck source=../../guests/bootstrap.sh
. "$(dirname "$0")/../../guests/bootstrap.sh"

# So that apt can find what a package depends on.
chroot "$root" apt-get -qq update
mv "$root" "$tree"
