#!/bin/sh
# SPDX-License-Identifier: GPL-2.0-or-later
# install.sh IMAGE BASE DEB PACKAGE...: fills the file IMAGE with the Debian of the image BASE,
# after 'apt-get install DEB PACKAGE...' in it. Needs root, and a mount namespace of its own.
set -eu
image=$1 base=$2 deb=$3
shift 3
PATH=$PATH:/usr/sbin:/sbin

root=$(mktemp -d /var/tmp/specvm-debian.XXXXXX)
trap 'umount --quiet "$root/proc" "$root/dev" || true; rm -rf --one-file-system "$root"' EXIT
trap 'exit 1' HUP INT TERM
chmod 755 "$root"

# Mounting the image would take a loop device. rdump drops the setuid, setgid and sticky bits.
debugfs -R "rdump / $root" "$base"
cd "$root"
find . -type d -printf 'ls -p "/%P"\n' | debugfs -f - "$base" | awk -F / '
    /^debugfs: / { folder = $0; gsub(/^[^"]*"|"$/, "", folder); next }
    $3 ~ /^..[1-7]/ && $6 !~ /^\.\.?$/ { print substr($3, 3), "." folder "/" $6 }
' | while read -r mode path; do chmod "$mode" "$path"; done

# The lab boots its own copy of the kernel, with the modules that a machine needs.
echo 'path-exclude=*/lib/modules/*/kernel/*' >"$root/etc/dpkg/dpkg.cfg.d/lab"
echo 'force-unsafe-io' >>"$root/etc/dpkg/dpkg.cfg.d/lab"
apt-config dump Acquire | { grep -iE 'proxy|check-' || true; } >"$root/etc/apt/apt.conf.d/lab"
# The kernel may be from the security suite.
# shellcheck disable=SC2016
apt-get indextargets --format 'deb $(REPO_URI) $(RELEASE) main' 'Origin: Debian' \
    'Identifier: Packages' 'Component: main' | sort -u >"$root/etc/apt/sources.list"
cp "$root/etc/hosts" "$root/tmp/hosts"
cp /etc/resolv.conf /etc/hosts "$root/etc/"
printf '#!/bin/sh\nexit 101\n' >"$root/usr/sbin/policy-rc.d"
chmod +x "$root/usr/sbin/policy-rc.d"
cp "$deb" "$root/tmp/"

mount -t proc proc "$root/proc"
mount -t tmpfs dev "$root/dev"
cp -a /dev/null /dev/zero /dev/urandom /dev/fd "$root/dev/"
export LC_ALL=C.UTF-8 DEBIAN_FRONTEND=noninteractive INITRD=No
chroot "$root" apt-get update -o Acquire::Languages=none
chroot "$root" apt-get install --yes --no-install-recommends "/tmp/${deb##*/}" "$@"
chroot "$root" apt-get clean
# A package's script may have left a process that still has /dev/null open.
umount --lazy "$root/proc" "$root/dev"

rm -r "$root/etc/apt/apt.conf.d/lab" "$root/usr/sbin/policy-rc.d" "$root/var/lib/apt/lists"
mv "$root/tmp/hosts" "$root/etc/hosts"
: >"$root/etc/resolv.conf"
mke2fs -q -F -t ext4 -b 4096 -L root -E lazy_itable_init=0,lazy_journal_init=0 -d "$root" "$image"
