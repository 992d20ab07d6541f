#!/bin/sh
# SPDX-License-Identifier: GPL-2.0-or-later
# build-image.sh IMAGE SUITE MIRROR PACKAGES: fills the file IMAGE with a disk that is laid out
# as Debian's cloud images are, for BIOS and UEFI. Needs root, but no loop device.
set -eu
image=$1
# shellcheck source=../bootstrap.sh
. "$(dirname "$0")/../bootstrap.sh"

cd "$root"
rm -f etc/apt/apt.conf.d/99mmdebstrap etc/ssh/ssh_host_* var/lib/dbus/machine-id
: >etc/machine-id
echo localhost >etc/hostname
echo '127.0.0.1 localhost' >etc/hosts
ln -sf ../run/systemd/resolve/stub-resolv.conf etc/resolv.conf
chroot . systemctl --quiet enable systemd-networkd
mkdir -p boot/efi boot/grub
printf '%s\n' 'LABEL=root / ext4 rw,discard,errors=remount-ro 0 1' \
    'LABEL=EFI /boot/efi vfat defaults 0 0' >etc/fstab
cat >boot/grub/grub.cfg <<END
serial --speed=115200
terminal_output console serial
linux /$(echo boot/vmlinuz-*) root=LABEL=root ro console=tty0 console=ttyS0,115200
initrd /$(echo boot/initrd.img-*)
boot
END

# The partitions' first sectors.
bios=2048 efi=8192 system=262144
size=$(stat -c %s "$image")
sectors=$((size / 512 - system - 2048))

truncate -s "$size" tmp/disk
chroot . sfdisk --quiet --no-reread --no-tell-kernel /tmp/disk <<END
label: gpt
/tmp/disk1: start=$system, size=$sectors, type=linux
/tmp/disk14: start=$bios, size=$((efi - bios)), type=21686148-6449-6E6F-744E-656564454649
/tmp/disk15: start=$efi, size=$((system - efi)), type=uefi
END

grub() {
    chroot . grub-mkimage --prefix='(hd0,gpt1)/boot/grub' "$@" part_gpt ext2 normal linux serial
}
grub --format=i386-pc --output=/tmp/core.img biosdisk
grub --format=x86_64-efi --output=/tmp/bootx64.efi efi_gop
chroot . mformat -C -i /tmp/efi -v EFI -T $((system - efi)) -h 64 -s 32
chroot . mmd -i /tmp/efi ::EFI ::EFI/BOOT
chroot . mcopy -i /tmp/efi /tmp/bootx64.efi ::EFI/BOOT/BOOTX64.EFI

# put OFFSET: writes standard input into the image.
put() {
    dd of="$image" bs=64K seek="$1" oflag=seek_bytes conv=notrunc,sparse status=none
}
put 0 <tmp/disk
head -c 440 usr/lib/grub/i386-pc/boot.img | put 0
put $((bios * 512)) <tmp/core.img
put $((efi * 512)) <tmp/efi
# As grub-install does, tell each stage the sector of the next: 2048 and 2049.
printf '\000\010' | put 92
printf '\001\010' | put $((bios * 512 + 500))

rm tmp/disk tmp/core.img tmp/bootx64.efi tmp/efi
mke2fs -q -F -t ext4 -b 4096 -L root -E offset=$((system * 512)),nodiscard -d . "$image" $((sectors / 8))
