# SPDX-License-Identifier: GPL-2.0-or-later
"""The ways in which one process can tell another something, as steps for two actors."""

import errno
import fcntl
import itertools
import mmap
import os
import select
import signal
import socket
import stat
import struct
import termios
from collections.abc import Sequence
from dataclasses import dataclass

from lab.actor import SCRATCH, Actor, Result, call, step

CREATE = os.O_CREAT | os.O_RDWR
READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
PAGE = 4096

CHANNELS = {}
_ports = itertools.count(20000)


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
    return inet("127.0.0.1", next(_ports))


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


# Processes


@channel
def thread(stage):
    b = stage.parent.fork("thread")
    return in_memory(stage.parent, b, SCRATCH + 64, SCRATCH + 64)


@channel
def exit_and_wait(stage):
    a = stage.parent.fork()
    hear = [call("wait4", a.pid, 0, 0, 0)]
    return Channel(a, stage.parent, [call("exit_group", 0)], hear, a.pid, ends=True)


@channel
def exit_without_a_signal(stage):
    stage.parent.do(set_handler(signal.SIGCHLD, signal.SIG_IGN))
    a = stage.parent.fork()
    hear = [call("wait4", a.pid, 0, 0, 0)]
    return Channel(a, stage.parent, [call("exit_group", 0)], hear, -errno.ECHILD, ends=True)


@channel
def death_by_signal(stage):
    a, victim = stage.children()
    hear = [call("wait4", victim.pid, 0, 0, 0)]
    return Channel(a, stage.parent, [call("kill", victim.pid, signal.SIGKILL)], hear, victim.pid)


@channel
def death_of_the_parent(stage):
    b = stage.parent.fork()
    b.do(block_signal(signal.SIGUSR1), call("prctl", 1, signal.SIGUSR1))
    hear = [take_signal(signal.SIGUSR1)]
    return Channel(stage.parent, b, [call("exit_group", 0)], hear, signal.SIGUSR1, ends=True)


@channel
def signal_to_a_handler(stage):
    a, b = stage.children()
    b.do(block_signal(signal.SIGUSR2))
    hear = [call("rt_sigsuspend", u64(0), 8)]
    return Channel(a, b, [call("kill", b.pid, signal.SIGUSR2)], hear, -errno.EINTR)


@channel
def signal_to_a_signalfd(stage):
    a, b = stage.children()
    mask = u64(1 << signal.SIGUSR1 - 1)
    fd = b.do(block_signal(signal.SIGUSR1), call("signalfd4", -1, mask, 8, 0))[1]
    tell = [call("tgkill", b.pid, b.pid, signal.SIGUSR1)]
    return Channel(a, b, tell, [call("read", fd, SCRATCH, 128)], 128)


@channel
def sigio(stage):
    reader, writer = stage.parent.pair("pipe")
    a, b = stage.children()
    b.do(
        block_signal(signal.SIGIO),
        call("fcntl", reader, fcntl.F_SETOWN, b.pid),
        call("fcntl", reader, fcntl.F_SETFL, os.O_ASYNC),
    )
    return Channel(a, b, [write(writer)], [take_signal(signal.SIGIO)], signal.SIGIO)


# Streams


@channel
def pipe(stage):
    return stage.stream(*stage.parent.pair("pipe"))


@channel
def room_in_a_pipe(stage):
    reader, writer = stage.parent.pair("pipe")
    stage.one("fcntl", writer, fcntl.F_SETPIPE_SZ, PAGE)
    stage.one("write", writer, SCRATCH, PAGE)
    return stage.between_children([call("read", reader, SCRATCH, PAGE)], [write(writer)])


@channel
def fifo(stage):
    path = f"{stage.folder}/fifo"
    stage.one("mknod", path, stat.S_IFIFO | 0o600, 0)
    return stage.stream(stage.one("open", path, os.O_RDWR), stage.one("open", path, os.O_RDWR))


@channel
def opening_a_fifo(stage):
    path = f"{stage.folder}/fifo"
    stage.one("mknod", path, stat.S_IFIFO | 0o600, 0)
    hear = [call("open", path, os.O_RDONLY), call("getuid")]
    return stage.between_children([call("open", path, os.O_RDWR)], hear, heard=0)


def pty(stage):
    master = stage.one("open", "/dev/ptmx", os.O_RDWR | os.O_NOCTTY)
    stage.one("ioctl", master, 0x40045431, u32(0))  # TIOCSPTLCK
    return master, stage.one("ioctl", master, 0x5441, os.O_RDWR | os.O_NOCTTY)  # TIOCGPTPEER


@channel
def pty_output(stage):
    return stage.stream(*pty(stage))


@channel
def pty_input(stage):
    return stage.stream(*reversed(pty(stage)))


@channel
def pty_window_size(stage):
    master, slave = pty(stage)
    tell = [call("ioctl", master, termios.TIOCSWINSZ, u64(1))]
    hear = [call("ioctl", slave, termios.TIOCGWINSZ, SCRATCH), step("peek", SCRATCH)]
    return stage.between_children(tell, hear, blocks=False)


@channel
def eventfd(stage):
    fd = stage.one("eventfd2", 0, 0)
    tell, hear = [call("write", fd, u64(1), 8)], [call("read", fd, SCRATCH, 8)]
    return stage.between_children(tell, hear, heard=8)


@channel
def unix_stream(stage):
    return stage.stream(*stage.connection(unix(f"{stage.folder}/socket"), socket.AF_UNIX))


@channel
def unix_seqpacket(stage):
    return stage.stream(*stage.parent.pair("socketpair", socket.AF_UNIX, socket.SOCK_SEQPACKET, 0))


def datagram(stage, family, address):
    reader = stage.bound(socket.SOCK_DGRAM, address, family)
    writer = stage.one("socket", family, socket.SOCK_DGRAM, 0)
    tell = [call("sendto", writer, b"\n", 1, 0, address, len(address))]
    return stage.between_children(tell, [read(reader)])


@channel
def unix_datagram(stage):
    return datagram(stage, socket.AF_UNIX, unix(f"{stage.folder}/socket"))


@channel
def udp_loopback(stage):
    return datagram(stage, socket.AF_INET, loopback())


def connecting(stage, family, address):
    listener = stage.listener(address, family)
    tell = [call("socket", family, socket.SOCK_STREAM, 0)]
    tell += [call("connect", Result(0), address, len(address))]
    return stage.between_children(tell, [call("accept", listener, 0, 0), call("getuid")], heard=0)


@channel
def unix_connect(stage):
    return connecting(stage, socket.AF_UNIX, unix(f"\0{stage.folder}"))


@channel
def tcp_connect(stage):
    return connecting(stage, socket.AF_INET, loopback())


@channel
def tcp_listen(stage):
    address = loopback()
    listener = stage.bound(socket.SOCK_STREAM, address)
    client = stage.one("socket", socket.AF_INET, socket.SOCK_STREAM, 0)
    tell, hear = [call("listen", listener, 1)], [call("connect", client, address, 16)]
    return stage.between_children(tell, hear, heard=0, blocks=False)


@channel
def tcp_loopback(stage):
    return stage.stream(*stage.connection())


@channel
def tcp_to_its_own_address(stage):
    return stage.stream(*stage.connection(inet("10.0.2.15", next(_ports))))


@channel
def tcp_loopback_ipv6(stage):
    host = socket.inet_pton(socket.AF_INET6, "::1")
    address = struct.pack("=H", socket.AF_INET6) + next(_ports).to_bytes(2) + bytes(4) + host
    return stage.stream(*stage.connection(address + bytes(4), socket.AF_INET6))


@channel
def sendfile(stage):
    reader, writer = stage.connection()
    tell = [call("sendfile", writer, stage.file(), 0, 1)]
    return stage.between_children(tell, [read(reader)])


# Readiness, with no read after it


@channel
def poll(stage):
    reader, writer = stage.parent.pair("pipe")
    hear = [call("poll", struct.pack("ihh", reader, select.POLLIN, 0), 1, -1)]
    return stage.between_children([write(writer)], hear)


@channel
def select_on_tcp(stage):
    reader, writer = stage.connection()
    hear = [call("select", reader + 1, u64(1 << reader), 0, 0, 0)]
    return stage.between_children([write(writer)], hear)


@channel
def epoll(stage):
    reader, writer = stage.connection()
    fd = stage.one("epoll_create1", 0)
    stage.parent.do(watch(fd, reader))
    return stage.between_children([write(writer)], [epoll_wait(fd)])


@channel
def epoll_added_later(stage):
    reader, writer = stage.parent.pair("pipe")
    fd = stage.one("epoll_create1", 0)
    return stage.between_children([write(writer)], [watch(fd, reader), epoll_wait(fd)])


# A close as the only signal


@channel
def close_of_a_pipe(stage):
    reader, writer = stage.parent.pair("pipe")
    return stage.with_sole_owner(writer, [call("close", writer)], [read(reader)], heard=0)


@channel
def close_by_dup2(stage):
    reader, writer = stage.parent.pair("socketpair", socket.AF_UNIX, socket.SOCK_STREAM, 0)
    return stage.with_sole_owner(writer, [call("dup2", 0, writer)], [read(reader)], heard=0)


@channel
def close_by_exit(stage):
    reader, writer = stage.connection()
    tell = [call("exit_group", 0)]
    return stage.with_sole_owner(writer, tell, [read(reader)], heard=0, ends=True)


@channel
def close_by_exec(stage):
    reader, writer = stage.parent.pair("pipe")
    stage.one("fcntl", writer, fcntl.F_SETFD, fcntl.FD_CLOEXEC)
    return stage.with_sole_owner(writer, [step("exec")], [read(reader)], heard=0, ends=True)


@channel
def close_of_a_listener(stage):
    address = loopback()
    listener = stage.listener(address)
    client = stage.one("socket", socket.AF_INET, socket.SOCK_STREAM, 0)
    tell, hear = [call("close", listener)], [call("connect", client, address, 16)]
    return stage.with_sole_owner(listener, tell, hear, heard=-errno.ECONNREFUSED, blocks=False)


@channel
def reuse_of_a_port(stage):
    address = loopback()
    listener = stage.listener(address)
    successor = stage.one("socket", socket.AF_INET, socket.SOCK_STREAM, 0)
    tell, hear = [call("close", listener)], [call("bind", successor, address, 16)]
    return stage.with_sole_owner(listener, tell, hear, heard=0, blocks=False)


@channel
def shutdown(stage):
    reader, writer = stage.connection()
    tell = [call("shutdown", writer, socket.SHUT_WR)]
    return stage.between_children(tell, [read(reader)], heard=0)


@channel
def unlock(stage):
    held, wanted = stage.file(), stage.file()
    stage.one("flock", held, fcntl.LOCK_EX)
    tell, hear = [call("flock", held, fcntl.LOCK_UN)], [call("flock", wanted, fcntl.LOCK_EX)]
    return stage.between_children(tell, hear, heard=0)


@channel
def close_of_a_locked_file(stage):
    fd, lock = stage.file(), struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0)
    a, b = stage.children()
    a.do(call("fcntl", fd, fcntl.F_SETLK, lock))
    return Channel(a, b, [call("close", fd)], [call("fcntl", fd, fcntl.F_SETLKW, lock)], 0)


# Files and directories


def changes(stage, tell, hear, heard=1, **options):
    return stage.between_children(tell, hear, heard=heard, blocks=False, **options)


@channel
def file(stage):
    return changes(stage, [pwrite(stage.file())], pread(stage.file()))


@channel
def file_on_tmpfs(stage):
    stage.folder = stage.guest.new_folder("/tmp")
    return file(stage)


def overlay(stage):
    layers = ",".join(
        f"{name}dir={stage.guest.new_folder()}" for name in ("lower", "upper", "work")
    )
    stage.one("mount", "overlay", stage.folder, "overlay", 0, layers)


@channel
def file_on_an_overlay(stage):
    overlay(stage)
    return file(stage)


@channel
def file_size(stage):
    tell = [call("ftruncate", stage.file(), 1)]
    return changes(stage, tell, [call("lseek", stage.file(), 0, os.SEEK_END)])


@channel
def file_position(stage):
    fd = stage.file()
    return changes(stage, [read(fd)], [call("lseek", fd, 0, os.SEEK_CUR)])


@channel
def file_mode(stage):
    stage.file()
    a, b = stage.children()
    b.do(call("setuid", 1000))
    tell = [call("chmod", f"{stage.folder}/file", 0)]
    hear = [call("open", f"{stage.folder}/file", os.O_RDONLY)]
    return Channel(a, b, tell, hear, -errno.EACCES, blocks=False)


@channel
def create(stage):
    tell = [call("open", f"{stage.folder}/new", CREATE, 0o600)]
    return changes(stage, tell, [call("access", f"{stage.folder}/new", 0)], 0)


@channel
def directory_listing(stage):
    fd = stage.one("open", stage.folder, os.O_DIRECTORY)
    tell = [call("mkdir", f"{stage.folder}/a", 0o700)]
    return changes(stage, tell, [call("getdents64", fd, SCRATCH, PAGE)], 3 * 24)


@channel
def rename(stage):
    stage.file()
    tell = [call("rename", f"{stage.folder}/file", f"{stage.guest.new_folder()}/file")]
    return changes(stage, tell, [call("access", f"{stage.folder}/file", 0)], -errno.ENOENT)


@channel
def unlink_of_an_open_file(stage):
    fd = stage.file()
    return changes(stage, [call("unlink", f"{stage.folder}/file")], links("fstat", fd), 0)


@channel
def link_to_an_open_file(stage):
    fd = stage.file()
    tell = [call("link", f"{stage.folder}/file", f"{stage.folder}/other")]
    return changes(stage, tell, links("fstat", fd), 2)


# Shared memory


def in_memory(a, b, written, watched, **options):
    return Channel(a, b, [store(written)], [step("await", watched)], is_instant=True, **options)


@channel
def anonymous_memory(stage):
    (page,) = stage.parent.do(map_page(-1, flags=mmap.MAP_SHARED | mmap.MAP_ANONYMOUS))
    return in_memory(*stage.children(), page, page)


@channel
def mapped_file(stage):
    fd = stage.file()
    a, b = stage.children()
    return in_memory(a, b, *a.do(map_page(fd)), *b.do(map_page(fd)))


@channel
def mapped_file_on_an_overlay(stage):
    overlay(stage)
    return mapped_file(stage)


@channel
def system_v_memory(stage):
    segment = stage.one("shmget", 0, PAGE, 0o600)
    a, b = stage.children()
    return in_memory(a, b, *a.do(call("shmat", segment, 0, 0)), *b.do(call("shmat", segment, 0, 0)))


@channel
def memory_of_a_go_between(stage):
    """Which copies from one mapping to another without a system call."""
    first, second = stage.file("first"), stage.file("second")
    (a, b), between = stage.children(), stage.parent.fork()
    source, target = between.do(map_page(first), map_page(second))
    between.start(step("await", source), store(target))
    return in_memory(a, b, *a.do(map_page(first)), *b.do(map_page(second)))


def read_only_mapping(stage, b, flags=mmap.MAP_SHARED):
    opened = call("open", f"{stage.folder}/file", os.O_RDONLY)
    return b.do(opened, map_page(Result(0), mmap.PROT_READ, flags))[1]


@channel
def mapping_to_a_later_read_only_one(stage):
    fd = stage.file()
    a, b = stage.children()
    return in_memory(a, b, *a.do(map_page(fd)), read_only_mapping(stage, b))


@channel
def mapping_to_an_earlier_read_only_one(stage):
    stage.folder = stage.guest.new_folder("/tmp")
    fd = stage.file()
    a, b = stage.children()
    watched = read_only_mapping(stage, b)
    return in_memory(a, b, *a.do(map_page(fd)), watched, holds_all=True)


@channel
def mapping_to_read(stage):
    fd = stage.file()
    a, b = stage.children()
    return Channel(a, b, [store(*a.do(map_page(fd)))], pread(fd), blocks=False)


@channel
def ended_mapping_to_read(stage):
    fd = stage.file()
    return changes(
        stage, [map_page(fd), store(Result(0)), call("munmap", Result(0), PAGE)], pread(fd)
    )


@channel
def write_to_a_mapping(stage):
    fd = stage.file()
    a, b = stage.children()
    return Channel(a, b, [pwrite(fd)], [step("await", *b.do(map_page(fd)))])


@channel
def write_to_a_private_mapping(stage):
    fd = stage.file()
    a, b = stage.children()
    hear = [step("await", read_only_mapping(stage, b, mmap.MAP_PRIVATE))]
    return Channel(a, b, [pwrite(fd)], hear, holds_all=True)


@channel
def write_to_a_page_that_a_socket_holds(stage):
    fd, (reader, writer) = stage.file(), stage.connection()
    stage.one("sendfile", writer, fd, 0, 1)
    hear = [call("read", reader, SCRATCH + 64, 1), step("peek", SCRATCH + 64)]
    return changes(stage, [pwrite(fd)], hear, holds_all=True)


# Not tracked, and so conservative


@channel
def system_v_message(stage):
    queue = stage.one("msgget", 0, 0o600)
    tell = [call("msgsnd", queue, u64(1) + b"\n", 1, 0)]
    return stage.between_children(tell, [call("msgrcv", queue, SCRATCH, 1, 0, 0)])


@channel
def inotify(stage):
    fd, watcher = stage.file(), stage.one("inotify_init1", 0)
    stage.one("inotify_add_watch", watcher, f"{stage.folder}/file", 2)
    return stage.between_children([pwrite(fd)], [call("read", watcher, SCRATCH, 64)], heard=16)


@channel
def proc(stage):
    a, b = stage.children()
    (fd,) = b.do(call("open", f"/proc/{a.pid}/comm", os.O_RDONLY))
    return Channel(a, b, [call("prctl", 15, "a")], [call("read", fd, SCRATCH, 16)], 2, blocks=False)


@channel
def splice(stage):
    """The go-between is blocked in the transfer before the data exists."""
    (source, writer), (reader, target) = stage.parent.pair("pipe"), stage.connection()
    stage.parent.fork().begin(call("splice", source, 0, target, 0, 1, 0))
    return stage.stream(reader, writer)


@channel
def network_namespace(stage):
    """Its veth stands for any path on which ports may change."""
    port, (a, b) = next(_ports), stage.children()
    b.do(call("unshare", 0x40000000))  # CLONE_NEWNET
    stage.guest.vm.agent.run(
        f"set -e; ip link add name v{port} type veth; "
        f"peer=$(ip -o link show dev v{port} | sed 's/.*@//; s/:.*//'); "
        f"ip link set dev $peer netns {b.pid}; "
        f"ip address add 10.{port % 250}.9.1/24 dev v{port}; ip link set dev v{port} up; "
        f'nsenter -t {b.pid} -n sh -c "ip address add 10.{port % 250}.9.2/24 dev $peer; '
        f'ip link set dev $peer up"'
    )
    address = inet(f"10.{port % 250}.9.2", port)
    new = call("socket", socket.AF_INET, socket.SOCK_STREAM, 0)
    listener, *_ = b.do(new, call("bind", Result(0), address, 16), call("listen", Result(0), 1))
    writer, _ = a.do(new, call("connect", Result(0), address, 16))
    return Channel(a, b, [write(writer)], [read(*b.do(call("accept", listener, 0, 0)))])


@channel
def aio(stage):
    fd = stage.file()
    a, b = stage.children()
    context = a.do(call("io_setup", 1, SCRATCH + 512), step("peek", SCRATCH + 512))[1]
    request = struct.pack("QIIHhIQQq16x", 0, 0, 0, 1, 0, fd, SCRATCH + 64, 1, 0)  # a pwrite
    tell = [store(SCRATCH + 64), step("poke", SCRATCH + 128, request)]
    tell += [call("io_submit", context, 1, u64(SCRATCH + 128))]
    return Channel(a, b, tell, pread(fd), blocks=False)


@channel
def host_name(stage):
    hear = [call("uname", SCRATCH), step("peek", SCRATCH + 65)]
    return changes(stage, [call("sethostname", b"\1", 1)], hear, holds_all=True)


@channel
def extended_attribute(stage):
    fd = stage.file()
    tell = [call("fsetxattr", fd, "user.a", b"\1", 1, 0)]
    return changes(stage, tell, [call("fgetxattr", fd, "user.a", SCRATCH, 1)], holds_all=True)
