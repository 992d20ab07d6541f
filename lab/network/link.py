# SPDX-License-Identifier: GPL-2.0-or-later
"""A relay in the replication link that can be cut, delayed, slowed and damaged.

    link.cut()                       # silence both ways; nothing is closed
    link.to_standby.cut()            # or one way
    link.to_standby.corrupt(100)     # the byte after the next 100
    link.to_standby.truncate(Place(Frame.EPOCH_END, -1))

It carries one TCP connection, and passes a close on as it does data. A FarLink carries one after
another.
"""

import math
import queue
import socket
import threading
import time
from contextlib import suppress
from typing import Literal

from lab.host import wait_for
from lab.network.frames import FrameIndex, Place
from lab.network.lan import Host

_CHUNK = 1 << 18
_CHUNKS_IN_FLIGHT = 64
_SLOW_CHUNKS_PER_SECOND = 50


class Direction:
    """One way of the link. A fault strikes after so many more bytes, or at a place."""

    def __init__(self) -> None:
        self.delay = 0.0  # seconds
        self.rate: float | None = None  # bytes a second
        self.passed = 0
        self.record: bytearray | None = None  # if set, gains all that passes
        self._changed = threading.Condition()
        self._stop_at: float = math.inf
        self._then: Literal["wait", "close", "flip"] = "wait"
        self._struck = False
        self._frames = FrameIndex()
        self._sought: tuple[Place, int] | None = None

    def cut(self, at: int | Place = 0) -> None:
        """Pass nothing more, as a pulled cable. What is sent meanwhile waits for `mend`."""
        self._plan(at, "wait")

    def truncate(self, at: int | Place = 0) -> None:
        """Close the connection at both ends in place of the next byte."""
        self._plan(at, "close")

    def corrupt(self, at: int | Place = 0) -> None:
        """Flip a bit of one byte."""
        self._plan(at, "flip")

    def mend(self) -> None:
        self._plan(math.inf, "wait")

    def wait_struck(self) -> None:
        """Wait until the stream has come to the latest cut, truncation or corruption."""
        wait_for(lambda: self._struck, "the stream to reach the fault")

    def _plan(self, at: float | Place, then: Literal["wait", "close", "flip"]) -> None:
        with self._changed:
            self._sought = (at, self.passed) if isinstance(at, Place) else None
            self._stop_at = math.inf if isinstance(at, Place) else self.passed + at
            self._then, self._struck = then, False
            self._changed.notify_all()

    def carry(self, source: socket.socket, sink: socket.socket) -> None:
        """Relay until either end closes, and then close both."""
        in_flight: queue.Queue[tuple[float, bytes]] = queue.Queue(_CHUNKS_IN_FLIGHT)
        reader = threading.Thread(target=self._read, args=(source, in_flight), daemon=True)
        reader.start()
        data = b"."
        with suppress(OSError):
            while data:
                due, data = in_flight.get()
                if (early := due - time.monotonic()) > 0:
                    time.sleep(early)
                if not self._deliver(data, sink):
                    _hang_up(source, sink)
                    break
            sink.shutdown(socket.SHUT_WR)
        if data:
            with suppress(OSError):
                source.shutdown(socket.SHUT_RD)
        while data:
            _, data = in_flight.get()

    def _read(self, source: socket.socket, in_flight: "queue.Queue[tuple[float, bytes]]") -> None:
        data = b"."
        while data:
            rate = self.rate
            try:
                data = source.recv(math.ceil(rate / _SLOW_CHUNKS_PER_SECOND) if rate else _CHUNK)
            except OSError:
                data = b""
            with self._changed:
                self._frames.feed(data)
            in_flight.put((time.monotonic() + self.delay, data))
            if rate:
                time.sleep(len(data) / rate)

    def _is_at_fault(self) -> bool:
        if self._sought and (position := self._frames.find(*self._sought)) is not None:
            self._stop_at, self._sought = position, None
        return self.passed >= self._stop_at

    def _deliver(self, data: bytes, sink: socket.socket) -> bool:
        """Empty `data` stands for the close, which a cut holds back too."""
        while True:
            with self._changed:
                while self._is_at_fault():
                    self._struck = True
                    if self._then == "close":
                        return False
                    if self._then == "wait":
                        self._changed.wait()
                        continue
                    data = bytes(byte ^ 0x10 for byte in data[:1]) + data[1:]
                    self._stop_at = math.inf
                count = int(min(len(data), self._stop_at - self.passed))
                self.passed += count
            if self.record is not None:
                self.record += data[:count]
            sink.sendall(data[:count])
            if not (data := data[count:]):
                return True


class Link:
    """Listens at `uri` on the host `near`, and leads to `address`."""

    def __init__(self, near: Host, address: tuple[str, int]) -> None:
        self.to_standby, self.to_primary = Direction(), Direction()
        self._listener, self._far = near.socket(), near.socket()
        self._sockets = [self._listener, self._far]
        self._listener.bind((near.link_address, 0))
        self._listener.listen()
        self.uri = "tcp:{}:{}".format(*self._listener.getsockname())
        self._thread = threading.Thread(target=self._relay, args=(address,), daemon=True)
        self._thread.start()

    def cut(self) -> None:
        self.to_standby.cut()
        self.to_primary.cut()

    def mend(self) -> None:
        self.to_standby.mend()
        self.to_primary.mend()

    def delay(self, round_trip: float) -> None:
        self.to_standby.delay = self.to_primary.delay = round_trip / 2

    def close(self) -> None:
        """Both sides see the connection close. What a cut held back is lost."""
        _hang_up(*self._sockets)
        self.to_standby.truncate()
        self.to_primary.truncate()
        self._thread.join()
        for each in self._sockets:
            each.close()

    def _relay(self, address: tuple[str, int]) -> None:
        try:
            near, _ = self._listener.accept()
            self._sockets.append(near)
            self._far.connect(address)
        except OSError:
            _hang_up(*self._sockets)
            return
        _carry_both(near, self._far, self.to_standby, self.to_primary)


class FarLink:
    """A link that comes and goes, on the host `near` or else on loopback.

    The three settings hold from the next connection on.
    """

    def __init__(self, address: tuple[str, int], near: Host | None = None) -> None:
        self.round_trip = 0.0
        self.rate: float | None = None
        self.budget: int | None = None  # bytes, after which it stands still towards the standby
        self._new_socket = near.socket if near else socket.socket
        self._listener = self._new_socket()
        self._listener.bind((near.link_address if near else "127.0.0.1", 0))
        self._listener.listen()
        self.uri = "tcp:{}:{}".format(*self._listener.getsockname())
        self._lock = threading.Lock()
        self._is_cut = False
        self._ways: list[tuple[Direction, Direction, int | None]] = []
        self._sockets: list[socket.socket] = []
        self._carriers: list[threading.Thread] = []
        self._thread = threading.Thread(target=self._serve, args=(address,), daemon=True)
        self._thread.start()

    def cut(self) -> None:
        """Silence, for new connections too."""
        with self._lock:
            self._is_cut = True
            for out, back, _ in self._ways:
                out.cut()
                back.cut()

    def mend(self) -> None:
        with self._lock:
            self._is_cut = False
            for out, back, budget in self._ways:
                out.mend() if budget is None else out.cut(max(budget - out.passed, 0))
                back.mend()

    def drop(self) -> None:
        """Both sides see their connection close. What a cut held back is lost."""
        with self._lock:
            _hang_up(*self._sockets)
            for out, back, _ in self._ways:
                out.truncate()
                back.truncate()
            for carrier in self._carriers:
                carrier.join()
            for connection in self._sockets:
                connection.close()
            self._ways, self._sockets, self._carriers = [], [], []

    def close(self) -> None:
        _hang_up(self._listener)
        self._thread.join()
        self._listener.close()
        self.drop()

    def _serve(self, address: tuple[str, int]) -> None:
        while True:
            try:
                near, _ = self._listener.accept()
            except OSError:
                return
            with self._lock:
                self._connect(near, address)

    def _connect(self, near: socket.socket, address: tuple[str, int]) -> None:
        far = self._new_socket()
        self._sockets += [near, far]
        if far.connect_ex(address):
            _hang_up(near)
            return
        directions = (Direction(), Direction())
        if self.budget is not None:
            directions[0].cut(self.budget)
        for each in directions:
            each.delay, each.rate = self.round_trip / 2, self.rate
            if self._is_cut:
                each.cut()
        self._ways.append((*directions, self.budget))
        self._carriers.append(
            threading.Thread(target=_carry_both, args=(near, far, *directions), daemon=True)
        )
        self._carriers[-1].start()


def _carry_both(near: socket.socket, far: socket.socket, out: Direction, back: Direction) -> None:
    for each in (near, far):
        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    returning = threading.Thread(target=back.carry, args=(far, near), daemon=True)
    returning.start()
    out.carry(near, far)
    returning.join()


def _hang_up(*sockets: socket.socket) -> None:
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
