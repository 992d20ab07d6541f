#!/bin/bash
# SPDX-License-Identifier: GPL-2.0-or-later
# apparmor-host.sh APPARMOR LIBVIRT: starts libvirtd under Debian's own profiles, given the
# unpacked packages apparmor and libvirt-daemon-system. Only for the nested host.
set -euo pipefail
apparmor=$1 libvirt=$2
grep --quiet 'upperdir=/changes/upper' /proc/mounts

rm -rf /etc/apparmor.d /etc/libvirt /var/{lib,log,cache}/libvirt
cp -r "$apparmor/etc" "$apparmor"/usr/bin/aa-enabled "$libvirt/etc/apparmor.d" /var/tmp/
cp -r /var/tmp/etc/apparmor{,.d} /var/tmp/apparmor.d /etc/
mv /var/tmp/aa-enabled /usr/bin/
find "$apparmor" -name apparmor_parser -exec cp {} /sbin/ \;
find "$apparmor/usr/share" -maxdepth 1 -name apparmor-features -exec cp -r {} /usr/share/ \;
mkdir -p /etc/apparmor.d/{local/abstractions,tunables/{home,multiarch,xdg-user-dirs}.d}
mkdir -p /var/cache/apparmor
touch /etc/apparmor.d/local/{abstractions/libvirt-qemu,usr.sbin.libvirtd,usr.lib.libvirt.virt-aa-helper}

sed -i '/^libvirt-qemu:/d' /etc/passwd /etc/group
echo 'libvirt-qemu:x:64055:64055::/var/lib/libvirt:/usr/sbin/nologin' >>/etc/passwd
echo 'libvirt-qemu:x:64055:' >>/etc/group
chown root:libvirt-qemu /dev/kvm
chmod 660 /dev/kvm
chmod 666 /dev/{null,zero,urandom,random}
mkdir -p /etc/libvirt /var/log/libvirt/qemu
install -d -m 0711 /var/lib/libvirt/{images,boot}
install -d -m 0750 -o libvirt-qemu -g libvirt-qemu /var/lib/libvirt/qemu
printf '%s\n' 'auth_unix_ro = "none"' 'auth_unix_rw = "none"' \
    'log_outputs = "3:file:/var/log/libvirt/libvirtd.log"' >/etc/libvirt/libvirtd.conf
printf '%s\n' 'security_driver = "apparmor"' 'security_require_confined = 1' \
    'cgroup_controllers = []' 'stdio_handler = "file"' >/etc/libvirt/qemu.conf

# To probe these would take longer than all the rest.
rm -f /usr/bin/{kvm,qemu-system-i386} /usr/libexec/qemu-system-i386

# The kernel drops most of a burst of denials.
echo 0 >/proc/sys/kernel/printk_ratelimit
apparmor_parser --replace /etc/apparmor.d/usr.{sbin.libvirtd,lib.libvirt.virt-aa-helper}
libvirtd --daemon </dev/null >/dev/null 2>&1
