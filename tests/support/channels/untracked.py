# SPDX-License-Identifier: GPL-2.0-or-later
"""Channels that the tracker does not understand, and so treats conservatively."""

import os
import socket
import struct

from lab.programs.actor import SCRATCH, Result, call, step
from tests.support.channels.stage import (
    Channel,
    changes,
    channel,
    inet,
    loopback,
    ports,
    pread,
    pwrite,
    read,
    store,
    u32,
    u64,
    write,
)

CLONE_NEWNET = 0x40000000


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
    stage.parent.fork().begin_unflagged(call("splice", source, 0, target, 0, 1, 0))
    return stage.stream(reader, writer)


@channel
def network_namespace(stage):
    """Its veth stands for any path on which ports may change."""
    port, (a, b) = next(ports), stage.children()
    b.do(call("unshare", CLONE_NEWNET))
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


def attributes(*pairs):
    """Netlink's, from pairs of a type and a value."""

    def attribute(kind, value):
        if isinstance(value, list):
            kind, value = kind | 0x8000, attributes(*value)
        elif isinstance(value, str):
            value = value.encode() + b"\0"
        elif isinstance(value, int):
            value = value.to_bytes(4)
        return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)

    return b"".join(attribute(*pair) for pair in pairs)


def redirect_all_to(port):
    """What nft sends for a nat chain on output with the one rule 'redirect to :PORT'."""

    def message(kind, family, body=b""):
        request_and_create, nftables = 0x401, 10
        header = struct.pack("IHHIIBx", 20 + len(body), kind, request_and_create, 0, 0, family)
        return header + nftables.to_bytes(2) + body

    load_port = [(1, "immediate"), (2, [(1, 1), (2, [(1, port.to_bytes(2))])])]
    redirect = [(1, "redir"), (2, [(1, 1)])]
    table = attributes((1, "t"))
    chain = attributes((1, "t"), (3, "c"), (4, [(1, 3), (2, 0)]), (7, "nat"))
    rule = attributes((1, "t"), (2, "c"), (4, [(1, load_port), (1, redirect)]))
    changes = zip((0xA00, 0xA03, 0xA06), (table, chain, rule), strict=True)
    batch = b"".join(message(kind, socket.AF_INET, body) for kind, body in changes)
    return message(16, 0) + batch + message(17, 0)


@channel
def tcp_loopback_with_nat(stage):
    real, named, netfilter = loopback(), loopback(), 12
    stage.one("unshare", CLONE_NEWNET)
    client = stage.one("socket", socket.AF_INET, socket.SOCK_STREAM, 0)
    stage.one("ioctl", client, 0x8914, struct.pack("16sh22x", b"lo", 1))  # up
    rules = redirect_all_to(int.from_bytes(real[2:4]))
    netlink = stage.one("socket", socket.AF_NETLINK, socket.SOCK_RAW, netfilter)
    stage.one("write", netlink, rules, len(rules))
    listener = stage.listener(real)
    stage.one("connect", client, named, len(named))
    return stage.stream(stage.one("accept", listener, 0, 0), client)


@channel
def answer_to_fanotify(stage):
    """B can open the file only once A has allowed it."""
    stage.one("close", stage.file())
    path, (a, b) = f"{stage.folder}/file", stage.children()
    content_class, add, open_permission, allow = 4, 1, 0x10000, 1
    (group,) = a.do(call("fanotify_init", content_class, os.O_RDONLY))
    a.do(call("fanotify_mark", group, add, open_permission, -100, path))
    b.begin_unflagged(call("open", path, os.O_RDONLY))
    event = a.do(call("read", group, SCRATCH, 24), step("peek", SCRATCH + 16))[1]
    tell = [call("write", group, u32(event & 0xFFFFFFFF) + u32(allow), 8)]
    return Channel(a, b, tell, [], heard=0, blocks=False, is_instant=True, holds_all=True)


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
