# SPDX-License-Identifier: GPL-2.0-or-later
"""Pipes, terminals and sockets: their data, their readiness and their end."""

import errno
import fcntl
import os
import select
import socket
import stat
import struct
import termios

from lab.programs.actor import SCRATCH, Result, call, step
from tests.support.channels.stage import (
    PAGE,
    Channel,
    channel,
    epoll_wait,
    inet,
    loopback,
    ports,
    pty,
    read,
    u64,
    unix,
    watch,
    write,
)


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
    return stage.stream(*stage.connection(inet("10.0.2.15", next(ports))))


@channel
def tcp_loopback_ipv6(stage):
    host = socket.inet_pton(socket.AF_INET6, "::1")
    address = struct.pack("=H", socket.AF_INET6) + next(ports).to_bytes(2) + bytes(4) + host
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
