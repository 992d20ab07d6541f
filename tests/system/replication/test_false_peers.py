# SPDX-License-Identifier: GPL-2.0-or-later
"""Intact frames that ask for or claim what cannot be end the link, and harm nothing."""

import ctypes
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

import specvm
from lab.host import PATIENCE, wait_for
from lab.hosts.cluster import replication
from lab.network.frames import GREETING_BYTES, HEAD_BYTES, Frame
from tests.support.twins import MIB, twins

HASH = ctypes.CDLL("libxxhash.so.0").XXH3_64bits_withSeed
HASH.argtypes, HASH.restype = (ctypes.c_char_p, ctypes.c_size_t, ctypes.c_uint64), ctypes.c_uint64
HEARTBEAT = 7
BLOCK = 16 << 10


class FalsePeer:
    def __init__(self, connection):
        connection.settimeout(PATIENCE)
        self._socket, self._stream, self._sent = connection, connection.makefile("rb"), 0
        self._has_greeted = False
        connection.sendall(b"SPECVMR\n" + struct.pack("<I", 1))

    def send(self, type, payload=b""):
        head = struct.pack("<IIQ", type, len(payload), HASH(payload, len(payload), 0))
        self._socket.sendall(head + struct.pack("<Q", HASH(head, 16, self._sent)) + payload)
        self._sent += 1

    def receive(self):
        if not self._has_greeted:
            self._has_greeted = bool(self._stream.read(GREETING_BYTES))
        type, length = struct.unpack_from("<II", self._stream.read(HEAD_BYTES))
        payload = self._stream.read(length)
        return self.receive() if type == HEARTBEAT else (type, payload)

    def close(self):
        self._stream.close()
        self._socket.close()


def block_range(disk, offset, length):
    return struct.pack("<IQQ", disk, offset, length)


@pytest.fixture
def pair(start_guest, tmp_path):
    return start_guest(twins, tmp_path)


def meet_primary(pair, accept):
    """As its standby. Returns its hello too."""
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:
        uri = "tcp:{}:{}".format(*server.getsockname())
        started = pool.submit(pair.vm.qmp, "speculation-replicate", {"uri": uri})
        peer = FalsePeer(server.accept()[0])
        _, hello = peer.receive()
        peer.send(Frame.ACCEPT, accept)
        with suppress(specvm.CommandError):
            started.result()
    return peer, hello


def wait_error(vm):
    return wait_for(lambda: replication(vm).get("error"), "the link's end")


def test_standby_refuses_what_no_primary_would_ask(pair):
    peer, hello = meet_primary(pair, b"")
    peer.close()
    hello = hello[:16] + struct.pack("<I", int(PATIENCE * 1000)) + hello[20:]

    def ask(*frames):
        pair.standby.vm.qmp("speculation-standby", {"uri": "tcp:127.0.0.1:0"})
        port = int(replication(pair.standby.vm)["uri"].rsplit(":", 1)[1])
        peer = FalsePeer(socket.create_connection(("127.0.0.1", port)))
        peer.send(Frame.HELLO, hello)
        assert peer.receive()[0] == Frame.ACCEPT
        for frame in frames:
            peer.send(*frame)
        return closing(peer)

    begin = (Frame.BEGIN, b"\0")
    with ask(begin, (Frame.COMPARE, block_range(0, BLOCK, 2 * BLOCK))) as peer:
        type, hashes = peer.receive()
        assert (type, len(hashes)) == (Frame.ANSWER, 32)
    wrong = [
        block_range(1, 0, BLOCK),
        block_range(0, 0, BLOCK)[:-1],
        block_range(0, pair.size, BLOCK),
        block_range(0, (1 << 64) - BLOCK, 2 * BLOCK),
        block_range(0, 0, 8 * MIB),
        block_range(0, 0, 4 * MIB) * 2,
        block_range(0, 0, 0) * 1000,
    ]
    cases = [[begin, (Frame.COMPARE, question)] for question in wrong]
    cases += [[begin, (Frame.RESIZE, struct.pack("<IQ", 0, MIB))], [begin, begin]]
    cases += [[(Frame.COMPARE, block_range(0, 0, BLOCK))], [begin, (Frame.ANSWER,)]]
    for frames in cases:
        with ask(*frames):
            assert any(each in wait_error(pair.standby.vm) for each in ("peer sent", "cannot read"))
    pair.protect()
    assert pair.end()


@pytest.mark.parametrize("answer", [b"", bytes(17)])
def test_primary_refuses_an_answer_that_does_not_fit(pair, answer):
    # An offer with more ranges than it has, and a baseline that the primary never had.
    peer, _ = meet_primary(pair, b"\6" + b"\1" * 32 + b"\xff" * 4 + block_range(9, 1 << 63, 1))
    with closing(peer):
        assert peer.receive() == (Frame.BEGIN, b"\0")
        assert peer.receive() == (Frame.COMPARE, block_range(0, 0, 4 * MIB))
        peer.send(Frame.ANSWER, answer)
        assert "invalid answer" in wait_error(pair.vm)
    pair.protect()
    assert pair.end()


def test_standby_of_the_first_release_gets_none_of_the_newer_frames(pair):
    peer, _ = meet_primary(pair, b"")
    with closing(peer):
        assert peer.receive()[0] in (Frame.EPOCH_PART, Frame.EPOCH_END)
