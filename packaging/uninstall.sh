#!/bin/bash
# SPDX-License-Identifier: GPL-2.0-or-later
# Removes what install.py has put into $DESTDIR$PREFIX. Images and journals stay.
source "$(dirname "$0")/../scripts/common.sh"

prefix=${PREFIX:-/usr/local}
top=${DESTDIR:-}${prefix/#\~/$HOME}
[[ -f $top/lib/specvm/specvm-qemu ]] ||
    die "specvm is not installed in $top. Give the PREFIX and DESTDIR of 'make install'."
[[ -w $top/lib/specvm ]] || die "cannot change $top. Use sudo."

if [[ -z ${DESTDIR:-} ]] && grep --quiet --no-messages --fixed-strings "\"$top/share/specvm/" \
    /etc/apparmor.d/local/usr.sbin.libvirtd; then
    "$top/lib/specvm/set-up-host" remove
fi
[[ -n ${DESTDIR:-} ]] || ((EUID)) || "$top/bin/specvm" libvirt-hook remove
agents=lib/ocf/resource.d/specvm
[[ -n ${DESTDIR:-} || ! -L /usr/$agents || ! /usr/$agents -ef $top/$agents ]] || rm "/usr/$agents"
cd "$top"
rm -rf lib/specvm share/specvm share/doc/specvm $agents
rm -f bin/specvm{,-qemu} share/man/man1/specvm{,-qemu}.1 \
    share/{bash-completion/completions/specvm,zsh/site-functions/_specvm} \
    share/fish/vendor_completions.d/specvm.fish lib/systemd/system/pacemaker.service.d/specvm.conf
for unit in "$root"/packaging/systemd/*.in; do
    rm -f "lib/systemd/system/$(basename "$unit" .in)"
done
say "removed from $top"
