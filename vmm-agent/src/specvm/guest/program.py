# SPDX-License-Identifier: GPL-2.0-or-later
"""Linux programs of a few system calls. No program that every guest has can issue an ioctl."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass

# For a program's file. Any of them may be mounted noexec; those in RAM come first.
PLACES = ("/dev", "/run", "/dev/shm", "/tmp", "/var/tmp", "")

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
_ABIS = {"x86_64": _X86_64, "i686": _I386, "i586": _I386}


def find_abi(system: Mapping[str, object]) -> Abi | None:
    """`system` is as from guest-get-osinfo."""
    return None if system.get("id") == "mswindows" else _ABIS.get(str(system.get("machine")))


def build(abi: Abi, *calls: tuple[str, *tuple[int | bytes, ...]]) -> bytes:
    """An executable that exits with the errno of its last call. Bytes are passed by address."""
    data = bytearray()

    def constant(value: bytes) -> int:
        data.extend(value)
        return _ADDRESS + _HEADERS + len(data) - len(value)

    def call(name: str, *arguments: int | bytes) -> bytes:
        numbers = [constant(each) if isinstance(each, bytes) else each for each in arguments]
        values = [(0, abi.calls[name]), *zip(abi.registers, numbers, strict=False)]
        moves = (struct.pack("<BI", _MOV_EAX + register, value) for register, value in values)
        return b"".join(moves) + abi.trap

    code = [
        *(call(*each) for each in calls),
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
