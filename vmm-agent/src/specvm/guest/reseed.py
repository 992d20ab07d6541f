# SPDX-License-Identifier: GPL-2.0-or-later
"""Gives a Linux guest's random number generator a new key.

A rollback restores the old key. A write to /dev/urandom only reaches the pool from which
Linux takes the next key, up to a minute later (drivers/char/random.c). RNDRESEEDCRNG takes
it at once, so we bring a program that issues it.
"""

import errno
import secrets
import shlex
import struct
from collections.abc import Callable, Mapping
from weakref import WeakKeyDictionary

from specvm.errors import CommandError
from specvm.guest import program
from specvm.guest.lookout import Guard
from specvm.guest.shell import Run, new_name, sh
from specvm.qemu.monitor import Monitor

# The program's exit status is the errno of RNDRESEEDCRNG, which Linux has had since 4.17.
_SUCCESS = (0, errno.EINVAL)

_SEED_BYTES = 64
_O_WRONLY = 1
_RNDADDTOENTCNT = 0x40045201
_RNDRESEEDCRNG = 0x5207

# How many rollbacks there had been when a connection last reseeded its guest.
_reseeded_after: WeakKeyDictionary[Monitor, int] = WeakKeyDictionary()


def reseed(guard: Guard, system: Callable[[], Mapping[str, object]], run: Run, who: str) -> None:
    """Also without a rollback in this QEMU: the guest may have come from another.

    `run` must be root's, and `who` names it in an error.
    """
    rollbacks = guard.before.rollback.count
    if _reseeded_after.get(guard.monitor) == rollbacks:
        return
    if abi := program.find_abi(system()):
        name = new_name()
        fresh = any(_run_at(f"{place}/{name}", abi, run) for place in program.PLACES)
        fix = f"Let {who} run a program from /dev, /run or /tmp that uses /dev/urandom"
    else:
        fresh = has_generation_id(guard.monitor)
        fix = "Restart the VM with -device vmgenid, or after 'specvm enable'"
    if rollbacks and not fresh:
        raise guard.error("the guest would repeat random numbers from before a rollback", fix)
    _reseeded_after[guard.monitor] = rollbacks


def forget_seed(monitor: Monitor) -> None:
    """A new boot may take its seed from a disk that has been rolled back."""
    _reseeded_after.pop(monitor, None)


def has_generation_id(monitor: Monitor) -> bool:
    try:
        return bool(monitor.execute("query-vm-generation-id", None))
    except CommandError:
        return False


def _run_at(path: str, abi: program.Abi, run: Run) -> bool:
    code = program.build(
        abi,
        ("unlink", path.encode() + b"\0"),
        ("close", 0),  # so that the next descriptor is known
        ("open", b"/dev/urandom\0", _O_WRONLY),
        ("write", 0, secrets.token_bytes(_SEED_BYTES), _SEED_BYTES),
        # Before 5.18, Linux takes no key from a pool without credit.
        ("ioctl", 0, _RNDADDTOENTCNT, struct.pack("<i", 8 * _SEED_BYTES)),
        ("ioctl", 0, _RNDRESEEDCRNG, 0),
    )
    write, permit, start = ["tee", path], ["chmod", "700", path], [path]
    # A shell only saves requests.
    script = f"umask 077; {shlex.join(write)} && {shlex.join(permit)} && exec {shlex.join(start)}"
    status = run(sh(script), code)
    if status is None and run(write, code) == 0 and run(permit, None) == 0:
        status = run(start, None)
    if status not in _SUCCESS:
        run(["rm", "-f", path], None)
    return status in _SUCCESS
