#!/bin/bash
# SPDX-License-Identifier: GPL-2.0-or-later
# boot.sh FOLDER TREE SHARED INIT...: becomes process 1 of a host, with its changes in FOLDER.
#
# Runs in new mount, UTS, IPC, process and cgroup namespaces. The kernel is this machine's, so
# its settings are read-only and its devices absent. SHARED appears as /mnt/shared.
set -euo pipefail
folder=$1 tree=$2 shared=$3
shift 3
[[ $$ == 1 ]]
cd "$folder"

mkdir -p upper work root
mount -t overlay -o "lowerdir=$tree,upperdir=upper,workdir=work" root root
cd root
mount --mkdir --bind "$shared" mnt/shared

mount -t proc proc proc
for each in sys sysrq-trigger irq bus fs; do
    [[ ! -e proc/$each ]] || mount --bind -o ro "proc/$each" "proc/$each"
done
cat /proc/sys/kernel/random/uuid >../boot-id
mount --bind -o ro ../boot-id proc/sys/kernel/random/boot_id
mount -t sysfs -o ro sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup

mount -t tmpfs -o mode=755 dev dev
mkdir dev/{net,pts}
cp -a --parents /dev/{null,zero,full,random,urandom,tty,net/tun} .
mount -t devpts -o newinstance,ptmxmode=666,gid=5 devpts dev/pts
ln -s pts/ptmx dev/ptmx
# A copy and never a mount: systemd changes the owner and mode of its console.
cp -a /dev/null dev/console

mkdir -p .machine
pivot_root . .machine
umount --lazy /.machine
mount --make-rshared /
exec "$@"
