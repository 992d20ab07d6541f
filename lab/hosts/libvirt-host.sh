#!/bin/bash
# SPDX-License-Identifier: GPL-2.0-or-later
# libvirt-host.sh FOLDER NAME QEMU_FOLDER QEMU_USER kvm|qemu: the first process of a libvirt host.
#
# Runs in new mount, UTS and process namespaces. Does what Debian's libvirt-daemon-system
# would, but in FOLDER; prints a line; and ends the host when its input ends.
set -euo pipefail
folder=$1 name=$2 qemu=$3 user=$4 type=$5
[[ $$ == 1 ]]
cd "$folder"

hostname "$name"
mount -t sysfs sysfs /sys

rm -rf run
mkdir -p run/{home,lab,lock,specvm-qemu} etc/{upper,work} var/{lib,log,cache}
chmod 1777 run/lab
mount --bind -o ro "$qemu" run/specvm-qemu
mount --rbind run /run
# virt-install reads its usb.ids.
[[ ! -d /var/lib/usbutils ]] || cp -a /var/lib/usbutils var/lib/
for each in lib log cache; do
    mount --bind "var/$each" "/var/$each"
done
mount -t overlay etc -o "lowerdir=/etc,upperdir=$folder/etc/upper,workdir=$folder/etc/work" /etc

if [[ $type == kvm ]]; then
    # A node of our own, which QEMU's user can open.
    mount --mkdir -t tmpfs kvm /run/kvm
    cp -a /dev/kvm /run/kvm/
    chown "$user" /run/kvm/kvm
    mount --bind /run/kvm/kvm /dev/kvm
elif [[ -e /dev/kvm ]]; then
    # If QEMU's user could open this stand-in, libvirtd would probe it at every define.
    mknod -m 0600 /run/no-kvm c 1 3
    mount --bind /run/no-kvm /dev/kvm
fi

first_boot() {
    sed -i '/^libvirt-qemu:/d' /etc/passwd /etc/group
    echo "libvirt-qemu:x:$user:$user::/var/lib/libvirt:/usr/sbin/nologin" >>/etc/passwd
    echo "libvirt-qemu:x:$user:" >>/etc/group
    echo "127.0.1.1 $name" >>/etc/hosts

    rm -rf /etc/libvirt
    mkdir -p /etc/libvirt /var/log/libvirt/qemu
    install -d -m 0711 /var/lib/libvirt/{images,boot}
    install -d -m 0750 -o "$user" -g "$user" /var/lib/libvirt/qemu
    install -d -m 0750 -o tss /var/lib/swtpm-localca

    cat >/etc/libvirt/libvirtd.conf <<END
host_uuid = "$(</proc/sys/kernel/random/uuid)"
auth_unix_ro = "none"
auth_unix_rw = "none"
# The lab's network leads nowhere.
listen_tls = 0
listen_tcp = 1
auth_tcp = "none"
log_outputs = "3:file:/var/log/libvirt/libvirtd.log"
END
    cat >/etc/libvirt/qemu.conf <<END
security_driver = "none"
cgroup_controllers = []
seccomp_sandbox = 1
END
}
[[ -d /var/lib/libvirt ]] || first_boot

PATH=$PATH:/usr/sbin virtlogd --daemon </dev/null >/dev/null
echo ready
# As process 1, the shell also reaps the daemons' orphans.
cat >/dev/null
