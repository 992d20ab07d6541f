# SPDX-License-Identifier: GPL-2.0-or-later
"""Made-up epochs for a verifier to follow."""

import struct
from types import SimpleNamespace

from specvm.verify import Finding, Region, Secrets

SECRET = b"correct-horse-battery-staple"
FIN, SYN, ACK = 0x01, 0x02, 0x10


def ipv4(protocol, data, fragment=0, length=None, to=b"  to"):
    length = 24 + len(data) if length is None else length
    head = struct.pack("!BxHHHxB2x4s4s4x", 0x46, length, 7, fragment, protocol, b"from", to)
    return (bytes(12) + b"\x08\x00" + head + data).ljust(60, b"\xff")


def ipv6(protocol, data):
    data = struct.pack("!BB6x", protocol, 0) + data
    head = struct.pack("!B3xHBx16s16s", 0x60, len(data), 60, b"from", b"to")
    return bytes(12) + b"\x81\x00\x00\x05\x86\xdd" + head + data


def tcp(sequence, data=b"", flags=ACK, port=1):
    return struct.pack("!HHI4xBB10x", port, 80, sequence % 2**32, 6 << 4, flags) + data


def udp(data):
    return struct.pack("!HH4x", 1, 53) + data


class Follower:
    def __init__(self, verifier=None):
        self.verifier = verifier or Secrets({"it": SECRET})
        self.verifier.start()
        self.state, self.id = {}, 0

    def __call__(self, *frames, writes=(), serial=()):
        """The results for one more epoch. A write is an offset and its data."""
        self.id += 1
        output = [Region("packet", "net", 0, memoryview(frame)) for frame in frames]
        output += [Region("bytes", "port", 0, memoryview(data)) for data in serial]
        written = [Region("write", "disk", at, memoryview(data)) for at, data in writes]
        epoch = SimpleNamespace(id=self.id, output=output, writes=written)
        return list(self.verifier.follow(epoch, self.state))

    def finds(self, *frames, **others):
        return any(isinstance(result, Finding) for result in self(*frames, **others))
