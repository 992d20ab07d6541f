# SPDX-License-Identifier: GPL-2.0-or-later
"""Drivers for the devices that talk to an outsider: UARTs, virtio-serial ports and NICs."""

import functools
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from lab.host import wait_for
from lab.network.lines import FRAME_TYPE, Lines
from lab.qtest.bus import Bus
from lab.qtest.virtio import Queue, Virtio

_LOG_BYTES = 1 << 20
_RECEIVE_BUFFERS = 8


class Port(ABC):
    """The guest's end of the channel `id`. `outside` is the other."""

    def __init__(self, bus: Bus, id: str) -> None:
        self.id = id
        self._bus = bus
        self._log = bus.allocate(_LOG_BYTES)  # its length, and then chunks that each have one

    @functools.cached_property
    def outside(self) -> Lines:
        return self._bus.vm.channel(self.id)

    def say(self, *lines: str) -> None:
        """Returns once the device has taken them all."""
        self.send(*self._chunks(lines))

    def send(self, *chunks: bytes) -> None:
        """The same for bytes, which on a NIC are frames."""
        wait_for(Sending(self, chunks).push, f"{self.id} to take the guest's output")

    def start_saying(self, lines: Iterable[str]) -> "Sending":
        """For more than the device may take now."""
        return Sending(self, self._chunks(lines))

    def received(self) -> list[bytes]:
        """All that the guest has ever received, as far as it remembers."""
        log = self._bus.read(self._log + 4, self._bus.load(self._log))
        if new := b"".join(len(chunk).to_bytes(2) + chunk for chunk in self._take()):
            assert 4 + len(log + new) <= _LOG_BYTES
            self._bus.write(self._log + 4 + len(log), new)
            log += new
            self._bus.store(self._log, len(log))
        chunks, at = [], 0
        while at < len(log):
            end = at + 2 + int.from_bytes(log[at : at + 2])
            chunks.append(log[at + 2 : end])
            at = end
        return chunks

    def heard(self, at_least: int = 0) -> list[str]:
        """The same as lines, once there are so many."""

        def lines() -> list[str]:
            return b"".join(map(self._text, self.received())).decode().split("\n")[:-1]

        wait_for(lambda: len(lines()) >= at_least, f"{at_least} lines on {self.id}")
        return lines()

    def deliver(self, *lines: str) -> None:
        """Send lines from outside, and wait until the guest has heard them."""
        for line in lines:
            before = len(self.heard())
            self.outside.send(line)
            self.heard(before + 1)

    def _chunks(self, lines: Iterable[str]) -> list[bytes]:
        return [f"{line}\n".encode() for line in lines]

    def _text(self, chunk: bytes) -> bytes:
        return chunk

    @abstractmethod
    def room(self) -> int:
        """How many chunks the device can be given now."""

    @abstractmethod
    def give(self, chunks: Sequence[bytes]) -> None: ...

    @abstractmethod
    def is_idle(self) -> bool:
        """Whether it has passed on all that it was given."""

    @abstractmethod
    def _take(self) -> list[bytes]: ...


class Sending:
    """Output under way. It is no part of the guest's state, so drop it after a rollback."""

    def __init__(self, port: Port, chunks: Sequence[bytes]) -> None:
        self._port, self._chunks = port, chunks
        self.push()

    def push(self) -> bool:
        """Give the device all that it takes now. Returns whether it has passed on everything."""
        while self._chunks and (room := self._port.room()):
            self._port.give(self._chunks[:room])
            self._chunks = self._chunks[room:]
        return not self._chunks and self._port.is_idle()


class Uart(Port):
    """The ISA UART with that index, from 0."""

    _FIFO_CONTROL, _LINE_STATUS = 2, 5
    _FIFOS_ON, _FIFO_BYTES = 0xC1, 16
    _HAS_INPUT, _FIFO_EMPTY, _IDLE = 0x01, 0x20, 0x40

    def __init__(self, bus: Bus, id: str, index: int) -> None:
        super().__init__(bus, id)
        self._base = (0x3F8, 0x2F8, 0x3E8, 0x2E8)[index]
        bus.port_out(self._base + self._FIFO_CONTROL, self._FIFOS_ON)

    def _status(self, bit: int) -> bool:
        return bool(self._bus.port_in(self._base + self._LINE_STATUS) & bit)

    def _chunks(self, lines: Iterable[str]) -> list[bytes]:
        data, size = b"".join(super()._chunks(lines)), self._FIFO_BYTES
        return [data[at : at + size] for at in range(0, len(data), size)]

    def room(self) -> int:
        return int(self._status(self._FIFO_EMPTY))

    def give(self, chunks: Sequence[bytes]) -> None:
        self._bus.run([f"outb {self._base} {byte}" for byte in b"".join(chunks)])

    def is_idle(self) -> bool:
        return self._status(self._IDLE)

    def _take(self) -> list[bytes]:
        data = bytearray()
        while self._status(self._HAS_INPUT):
            data.append(self._bus.port_in(self._base))
        return [bytes(data)] if data else []


class _VirtioPort(Port):
    """Has the queue with that number for input, and the next for output."""

    _header = b""

    def __init__(self, device: Virtio, id: str, queue: int) -> None:
        super().__init__(device.bus, id)
        self._input, self._output = Queue(device, queue), Queue(device, queue + 1)
        device.start()
        self._input.offer_buffers(_RECEIVE_BUFFERS)

    def room(self) -> int:
        return self._output.slots - self._output.pending()

    def give(self, chunks: Sequence[bytes]) -> None:
        self._output.add([[self._header + chunk] for chunk in chunks])
        self._bus.settle()

    def is_idle(self) -> bool:
        return not self._output.pending()

    def _take(self) -> list[bytes]:
        return [each[len(self._header) :] for each in self._input.take_filled(_RECEIVE_BUFFERS)]


class SerialController(Virtio):
    def __init__(self, bus: Bus, id: str) -> None:
        many_ports = 1 << 1
        super().__init__(bus, id, many_ports)
        self.control = Queue(self, 3, room=8)


class SerialPort(_VirtioPort):
    """The guest has it open at first."""

    def __init__(self, controller: SerialController, id: str, number: int) -> None:
        super().__init__(controller, id, 2 * number + 2)
        self._control, self._number = controller.control, number
        self.set_open(True)

    def set_open(self, is_open: bool) -> None:
        port_open = 6
        self._control.add([[struct.pack("<IHH", self._number, port_open, is_open)]])
        wait_for(lambda: not self._control.pending(), f"{self.id} to open or close")


class NetPort(_VirtioPort):
    """A virtio-net NIC. A line is one frame, as for `lab.network.lines.Frames`."""

    _header = bytes(10)
    _ETHERNET = bytes.fromhex("ffffffffffff 525400000001") + FRAME_TYPE.to_bytes(2)

    def __init__(self, bus: Bus, id: str, device: str) -> None:
        virtio = Virtio(bus, device)
        super().__init__(virtio, id, 0)
        self._link_status = virtio.base + 26

    def has_carrier(self) -> bool:
        return bool(self._bus.port_in(self._link_status) & 1)

    def _chunks(self, lines: Iterable[str]) -> list[bytes]:
        return [self._ETHERNET + chunk for chunk in super()._chunks(lines)]

    def _text(self, chunk: bytes) -> bytes:
        is_line = chunk[12:14] == self._ETHERNET[12:]
        return chunk[len(self._ETHERNET) :].rstrip(b"\0") if is_line else b""
