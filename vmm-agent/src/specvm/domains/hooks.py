# SPDX-License-Identifier: GPL-2.0-or-later
"""The two scripts by which libvirt runs recovery.py and selinux.py, and their installation."""

import os
import shlex
import signal
from contextlib import suppress
from pathlib import Path

import libvirt

from specvm.locations import FORK_FOLDER_SUFFIX, find_command
from specvm.virt.files import is_local

QEMU_HOOK = Path("/etc/libvirt/hooks/qemu.d/specvm-journal")
DAEMON_HOOK = Path("/etc/libvirt/hooks/daemon.d/specvm-journal")
# For each domain that runs, its XML as it started. A boot forgets them.
STARTED = Path("/run/specvm-hooks")
# The title of the domain that `disable` and `enable` start to recover a journal.
HELPER_TITLE = "specvm recovers the journal"

_DAEMONS = ("libvirtd", "virtqemud")

# The shell does all that it can, so that only a start under SELinux waits for Python.
_HEAD = """\
#!/bin/sh
# Written by specvm: recovers journals after a crash, labels them, and clears up after forks.
[ -x {program} ] || exit 0
specvm() {{ timeout --signal=KILL 75 {command} libvirt-hook "$@"; }}
"""
_QEMU_BODY = f"""
domain=$(cat)
case $domain in *speculation*) ;; *) exit 0 ;; esac
uuid=${{domain#*<uuid>}}
uuid=${{uuid%%<*}}
note() {{ (umask 077 && mkdir -p {STARTED} && printf '%s\\n' "$domain" >"{STARTED}/$1"); }}

case $2/$domain in start/*"model='selinux'"*)
    printf '%s\\n' "$domain" | specvm label || exit
esac

# A fork has no journal to recover, but leaves a folder.
case $domain in *"/libvirt-$uuid{FORK_FOLDER_SUFFIX}'"*)
    [ "$2" != release ] || printf '%s\\n' "$domain" | specvm released
    exit 0
esac

case $2 in
restore | migrate) note "$uuid.resumes" ;;
prepare)
    rm -f "{STARTED}/$uuid" 2>/dev/null
    # A guest that has run already must go on with the journal that it had.
    rm "{STARTED}/$uuid.resumes" 2>/dev/null && exit 0
    case $domain in
    *"/libvirt-$uuid.specvm/"* | *"<title>{HELPER_TITLE}</title>"*) ;;
    *journal=*/libvirt-????????-????-????-????-????????????.specvm/journal*)
        echo "specvm: $1 has another domain's journal, as after virt-clone." \\
            "Run 'specvm enable' on it." >&2
        exit 1
        ;;
    esac
    ;;
started | reconnect) note "$uuid" ;;
stopped)
    printf '%s\\n' "$domain" | specvm stopped
    exit
    ;;
esac
exit 0
"""
_DAEMON_BODY = f"""
# libvirt's other daemons run this too, at times when a domain may be starting.
read -r daemon <"/proc/$PPID/comm"
case $2/$daemon in {" | ".join(f"start/{daemon}" for daemon in _DAEMONS)}) specvm boot ;; esac
"""


def are_missing(connection: libvirt.virConnect) -> bool:
    """False also where this process cannot tell."""
    can_look = is_local(connection) and os.access("/etc/libvirt", os.X_OK)
    return can_look and not all(os.access(hook, os.X_OK) for hook in (QEMU_HOOK, DAEMON_HOOK))


def install() -> None:
    """Needs root. The hooks run this very `specvm`."""
    command = find_command()
    head = _HEAD.format(program=shlex.quote(command[0]), command=shlex.join(command))
    for hook, body in ((QEMU_HOOK, _QEMU_BODY), (DAEMON_HOOK, _DAEMON_BODY)):
        hook.parent.mkdir(parents=True, exist_ok=True)
        # libvirt would run a draft in the same folder.
        draft = hook.parent.with_name(f".{hook.name}.new")
        draft.write_text(head + body)
        draft.chmod(0o755)
        draft.replace(hook)
    _reload_daemon()


def uninstall() -> None:
    """Unless they are those of another installation."""
    for hook in (QEMU_HOOK, DAEMON_HOOK):
        with suppress(FileNotFoundError):
            if f" {shlex.join(find_command())} libvirt-hook " in hook.read_text():
                hook.unlink()


def _reload_daemon() -> None:
    """It looks for hooks only as it starts or reloads. Its domains run on."""
    for daemon in _DAEMONS:
        with suppress(OSError, ValueError):
            pid = int(Path(f"/run/{daemon}.pid").read_text())
            if Path(f"/proc/{pid}/comm").read_text().strip() == daemon:
                os.kill(pid, signal.SIGHUP)
