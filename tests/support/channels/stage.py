# SPDX-License-Identifier: GPL-2.0-or-later
"""What channels are made of."""

import itertools
import mmap
import os
import select
import signal
import socket
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from lab.programs.actor import SCRATCH, Actor, call, step

CREATE = os.O_CREAT | os.O_RDWR
READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
PAGE = 4096

CHANNELS = {}
ports = itertools.count(20000)


@dataclass
class Channel:
    """After `a` has done `tell`, the last step of `hear` gives `b` the result `heard`."""

    a: Actor
    b: Actor
    tell: Sequence[str]
    hear: Sequence[str]
    heard: int = 1
    blocks: bool = True  # whether `hear` waits for `tell`
    ends: bool = False  # whether `tell` ends `a`
    is_instant: bool = False  # whether `b` depends on all that `a` does, even untold
    holds_all: bool = False  # whether the tracker makes the whole VM wait


class Stage:
    """`parent` sets a channel up, and its children inherit that."""

    def __init__(self, guest):
        self.guest = guest
        self.parent = guest.fork()
        self.folder = guest.new_folder()

    def one(self, name, *arguments):
        return self.parent.do(call(name, *arguments))[0]

    def file(self, name="file", size=PAGE):
        fd = self.one("open", f"{self.folder}/{name}", CREATE, 0o666)
        self.one("ftruncate", fd, size)
        return fd

    def bound(self, kind, address, family=socket.AF_INET):
        fd = self.one("socket", family, kind, 0)
        self.parent.do(call("setsockopt", fd, socket.SOL_SOCKET, socket.SO_REUSEADDR, u32(1), 4))
        self.one("bind", fd, address, len(address))
        return fd

    def listener(self, address, family=socket.AF_INET):
        fd = self.bound(socket.SOCK_STREAM, address, family)
        self.one("listen", fd, 4)
        return fd

    def connection(self, address=None, family=socket.AF_INET):
        address = address or loopback()
        listener = self.listener(address, family)
        client = self.one("socket", family, socket.SOCK_STREAM, 0)
        self.one("connect", client, address, len(address))
        return self.one("accept", listener, 0, 0), client

    def children(self):
        return self.parent.fork(), self.parent.fork()

    def between_children(self, tell, hear, **options):
        return Channel(*self.children(), tell, hear, **options)

    def stream(self, reader, writer):
        return self.between_children([write(writer)], [read(reader)])

    def with_sole_owner(self, fd, tell, hear, **options):
        """Only `a` has `fd`."""
        a = self.parent.fork()
        self.one("close", fd)
        return Channel(a, self.parent.fork(), tell, hear, **options)


def channel(function):
    CHANNELS[function.__name__.replace("_", "-")] = function
    return function


def u32(number):
    return struct.pack("I", number)


def u64(number):
    return struct.pack("Q", number)


def inet(host, port):
    return struct.pack("=H", socket.AF_INET) + port.to_bytes(2) + socket.inet_aton(host) + bytes(8)


def loopback():
    return inet("127.0.0.1", next(ports))


def unix(path):
    return struct.pack("=H", socket.AF_UNIX) + path.encode() + b"\0"


def write(fd):
    return call("write", fd, b"\n", 1)


def read(fd):
    return call("read", fd, SCRATCH, 1)


def pwrite(fd):
    return call("pwrite64", fd, b"\1", 1, 0)


def pread(fd):
    return [call("pread64", fd, SCRATCH + 64, 1, 0), step("peek", SCRATCH + 64)]


def map_page(fd, protection=READ_WRITE, flags=mmap.MAP_SHARED):
    return call("mmap", 0, PAGE, protection, flags, fd, 0)


def store(address):
    return step("poke", address, b"\1")


def watch(epoll, fd):
    return call("epoll_ctl", epoll, 1, fd, struct.pack("=IQ", select.EPOLLIN, 0))


def epoll_wait(epoll):
    return call("epoll_wait", epoll, SCRATCH, 1, -1)


def set_handler(number, handler):
    return call("rt_sigaction", number, u64(handler).ljust(32, b"\0"), 0, 8)


def block_signal(number):
    return call("rt_sigprocmask", signal.SIG_BLOCK, u64(1 << number - 1), 0, 8)


def take_signal(number):
    return call("rt_sigtimedwait", u64(1 << number - 1), 0, 0, 8)


def links(name, *arguments):
    """Steps whose last result is a file's link count."""
    return [call(name, *arguments, SCRATCH), step("peek", SCRATCH + 16)]


def pty(stage):
    master = stage.one("open", "/dev/ptmx", os.O_RDWR | os.O_NOCTTY)
    stage.one("ioctl", master, 0x40045431, u32(0))  # TIOCSPTLCK
    return master, stage.one("ioctl", master, 0x5441, os.O_RDWR | os.O_NOCTTY)  # TIOCGPTPEER


def changes(stage, tell, hear, heard=1, **options):
    return stage.between_children(tell, hear, heard=heard, blocks=False, **options)


def overlay(stage):
    layers = ",".join(
        f"{name}dir={stage.guest.new_folder()}" for name in ("lower", "upper", "work")
    )
    stage.one("mount", "overlay", stage.folder, "overlay", 0, layers)


def in_memory(a, b, written, watched, **options):
    return Channel(a, b, [store(written)], [step("await", watched)], is_instant=True, **options)
