# SPDX-License-Identifier: GPL-2.0-or-later
"""A program of a few system calls that gives a Linux guest's generator a new key.

A rollback restores the old key. A write to /dev/urandom only reaches the pool from which
Linux takes the next key, up to a minute later (drivers/char/random.c). RNDRESEEDCRNG takes
it at once, but no program that every guest has can issue an ioctl. So we bring one.
"""

import errno
import secrets
import shlex
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

# For the program's file. Any of them may be mounted noexec; those in RAM come first.
_PLACES = ("/dev", "/run", "/dev/shm", "/tmp", "/var/tmp", "")
# Its exit status is the errno of RNDRESEEDCRNG, which Linux has had since 4.17.
_SUCCESS = (0, errno.EINVAL)

_SEED_BYTES = 64
_O_WRONLY = 1
_RNDADDTOENTCNT = 0x40045201
_RNDRESEEDCRNG = 0x5207

_ADDRESS = 0x400000
_HEADERS = 128  # room for those of either class
_MOV_EAX = 0xB8
_NEG_EAX = b"\xf7\xd8"


@dataclass(frozen=True)
class Abi:
    elf_class: int
    elf_machine: int
    calls: dict[str, int]
    registers: tuple[int, int, int]  # of the arguments, as x86 encodes them
    trap: bytes


_X86_64 = Abi(
    elf_class=2,
    elf_machine=62,
    calls={"write": 1, "open": 2, "close": 3, "ioctl": 16, "exit": 60, "unlink": 87},
    registers=(7, 6, 2),  # edi, esi, edx
    trap=b"\x0f\x05",  # syscall
)
_I386 = Abi(
    elf_class=1,
    elf_machine=3,
    calls={"exit": 1, "write": 4, "open": 5, "close": 6, "unlink": 10, "ioctl": 54},
    registers=(3, 1, 2),  # ebx, ecx, edx
    trap=b"\xcd\x80",  # int $0x80
)
# By what Linux's uname says. The BSDs say amd64 or i386.
ABIS = {"x86_64": _X86_64, "i686": _I386, "i586": _I386}


# Runs words with an input in the guest, and returns their exit status; None if they cannot start.
Run = Callable[[Sequence[str], bytes | None], int | None]


def reseed(abi: Abi, name: str, run: Run) -> bool:
    """Whether it has worked. `name` is for the program's file, and must be hard to guess."""
    return any(_run_at(f"{place}/{name}", abi, run) for place in _PLACES)


def _run_at(path: str, abi: Abi, run: Run) -> bool:
    program = _program(abi, path)
    write, permit, start = ["tee", path], ["chmod", "700", path], [path]
    # A shell only saves requests.
    script = f"umask 077; {shlex.join(write)} && {shlex.join(permit)} && exec {shlex.join(start)}"
    status = run(["/bin/sh", "-c", script], program)
    if status is None and run(write, program) == 0 and run(permit, None) == 0:
        status = run(start, None)
    if status not in _SUCCESS:
        run(["rm", "-f", path], None)
    return status in _SUCCESS


def _program(abi: Abi, path: str) -> bytes:
    """An executable with a new seed in it, which removes itself from `path`."""
    data = bytearray()

    def constant(value: bytes) -> int:
        data.extend(value)
        return _ADDRESS + _HEADERS + len(data) - len(value)

    def call(name: str, *arguments: int) -> bytes:
        values = [(0, abi.calls[name]), *zip(abi.registers, arguments, strict=False)]
        moves = (struct.pack("<BI", _MOV_EAX + register, value) for register, value in values)
        return b"".join(moves) + abi.trap

    code = [
        call("unlink", constant(path.encode() + b"\0")),
        call("close", 0),  # so that the next descriptor is known
        call("open", constant(b"/dev/urandom\0"), _O_WRONLY),
        call("write", 0, constant(secrets.token_bytes(_SEED_BYTES)), _SEED_BYTES),
        # Before 5.18, Linux takes no key from a pool without credit.
        call("ioctl", 0, _RNDADDTOENTCNT, constant(struct.pack("<i", 8 * _SEED_BYTES))),
        call("ioctl", 0, _RNDRESEEDCRNG, 0),
        _NEG_EAX,
        bytes([0x89, 0xC0 + abi.registers[0]]),  # mov %eax, the first argument
        call("exit"),
    ]
    body = bytes(data) + b"".join(code)
    return _headers(abi, _HEADERS + len(data), _HEADERS + len(body)) + body


def _headers(abi: Abi, entry: int, size: int) -> bytes:
    """As in elf(5): an ET_EXEC whose one PT_LOAD maps the whole file, to read and execute."""
    mapping = (0, _ADDRESS, _ADDRESS, size, size)
    if abi.elf_class == 2:
        header = struct.Struct("<4sBBB9xHHIQQQIHHH6x")
        segment = struct.pack("<II6Q", 1, 5, *mapping, 4096)
    else:
        header = struct.Struct("<4sBBB9xHHIIIIIHHH6x")
        segment = struct.pack("<8I", 1, *mapping, 5, 4096)
    kind = (b"\x7fELF", abi.elf_class, 1, 1, 2, abi.elf_machine, 1)
    layout = (_ADDRESS + entry, header.size, 0, 0, header.size, len(segment), 1)
    return (header.pack(*kind, *layout) + segment).ljust(_HEADERS, b"\0")
