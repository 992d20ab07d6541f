# SPDX-License-Identifier: GPL-2.0-or-later
"""A flushes and tells B. Then B's reply is held, and C, who was told nothing, answers at once."""

import mmap
import os
import resource
import select
import socket
import struct

import pytest

from lab.guests.kernel import DEFAULT_SERIES, available_series
from lab.programs.actor import SCRATCH, Result, call, step
from tests.support.channels import CHANNELS
from tests.support.channels.stage import (
    CREATE,
    PAGE,
    READ_WRITE,
    Stage,
    inet,
    map_page,
    pread,
    pwrite,
    read,
    store,
    write,
)
from tests.support.guests.tracked import assert_answers, assert_is_held, restart, tracked_guest
from tests.support.sampling import sampled

RING_CLOSE, RING_WRITE, RING_SPLICE = 19, 23, 30
OTHER_SERIES = [series for series in available_series() if series != DEFAULT_SERIES]


@pytest.fixture
def guest(start_guest, tracker_series):
    return start_guest(tracked_guest, tracker_series)


def check_channel(guest, name, *, b_waits):
    """With `b_waits`, B is blocked before A flushes, if the channel can block."""
    channel, c = CHANNELS[name](Stage(guest)), guest.fork()
    a, b = channel.a, channel.b
    b_waits = b_waits and channel.blocks
    if b_waits:
        heard = b.begin(*channel.hear)
        c.do(step("asleep", b.pid))
    with guest.slow_disk():
        a.perform(*guest.flush())
        if not b_waits and not channel.is_instant:
            # The control: it is the channel that holds B, and not the flush as such.
            assert_answers(b)
        if b_waits or channel.ends:
            a.start(*channel.tell)
        else:
            a.perform(*channel.tell)
        b.wait_flag(heard if b_waits else b.start_flagged(*channel.hear))
        if not channel.holds_all:
            # B's reply was sent first, so it would be here by then.
            assert_answers(c)
        assert_is_held(b)
    assert b.last_reply()[-1] == channel.heard


@pytest.mark.parametrize("name", CHANNELS)
def test_a_reply_waits_for_the_flush_that_its_sender_heard_of(guest, name):
    check_channel(guest, name, b_waits=False)


def crowded_guest(start_guest, series):
    """With real-time actors that wake all the time, and interrupt others inside the hooks."""
    guest = start_guest(tracked_guest, series, preempt="full")
    for cpu in (0, 1):
        actor = guest.fork()
        actor.do(call("sched_setaffinity", 0, 8, struct.pack("Q", 1 << cpu)))
        actor.do(call("sched_setscheduler", 0, os.SCHED_FIFO, struct.pack("i", 1)))
        reader, writer = actor.pair("socketpair", socket.AF_UNIX, socket.SOCK_STREAM, 0)
        nap = call("nanosleep", struct.pack("qq", 0, 1_000_000), 0)
        actor.start(nap, write(writer), call("read", reader, SCRATCH, 1), step("again"))
    return guest


@pytest.mark.parametrize("name", sampled(CHANNELS, every=8))
def test_so_it_does_for_a_blocked_reader_under_full_preemption(start_guest, tracker_series, name):
    check_channel(crowded_guest(start_guest, tracker_series), name, b_waits=True)


def test_no_hook_is_skipped_under_full_preemption(start_guest, tracker_series):
    guest = crowded_guest(start_guest, tracker_series)
    guest.vm.agent.run("for i in 1 2; do dd if=/dev/zero bs=1 count=5000 | wc -c & done; wait")
    status = guest.command("status")
    assert (status["tracker"], status["skipped-hooks"]) == ("on", 0)


@pytest.mark.quick
def test_a_child_inherits_the_flush_through_fork_and_exec(guest):
    parent, c = guest.fork(), guest.fork()
    child, elder = parent.understudy(), parent.fork()
    with guest.slow_disk():
        parent.perform(*guest.flush(), child.hand_over())
        child.start(step("exec"))
        child.perform()
        assert_answers(elder)
        assert_answers(c)
        assert_is_held(child)
    assert child.last_reply() == [0]


def test_exec_ends_the_sharing_of_memory(guest):
    stage = Stage(guest)
    stage.parent.do(map_page(stage.file()))
    stays, leaves = stage.children()
    leaves.do(step("exec"))
    with guest.slow_disk():
        stage.parent.perform(*guest.flush())
        stays.perform()
        assert_answers(leaves)
        assert_is_held(stays)


def flushing_steps(stage, way):
    fd = stage.file()
    path = f"{stage.folder}/file"
    match way:
        case "fsync" | "fdatasync" | "syncfs":
            return [pwrite(fd), call(way, fd)]
        case "sync":
            return [pwrite(fd), call("sync")]
        case "msync":
            return [map_page(fd), store(Result(0)), call("msync", Result(0), PAGE, 4)]
        case "O_DSYNC":
            return [pwrite(stage.one("open", path, CREATE | os.O_DSYNC, 0))]
        case "RWF_DSYNC":
            return [call("pwritev2", fd, struct.pack("QQ", SCRATCH, 1), 1, 0, 0, os.RWF_DSYNC)]
        case "dirsync":
            folder = stage.one("open", stage.folder, os.O_DIRECTORY)
            stage.one("ioctl", folder, 0x40086602, struct.pack("Q", 0x90000))  # chattr +D
            return [call("mkdir", f"{stage.folder}/new", 0o700)]


@pytest.mark.parametrize(
    "way", ["fsync", "fdatasync", "syncfs", "sync", "msync", "O_DSYNC", "RWF_DSYNC", "dirsync"]
)
def test_each_kind_of_flush_holds_its_caller_alone(guest, way):
    stage = Stage(guest)
    steps = flushing_steps(stage, way)
    a, c = stage.children()
    with guest.slow_disk():
        a.perform(*steps)
        assert_answers(c)
        assert_is_held(a)
    assert min(a.last_reply()) >= 0


def test_a_bystander_may_do_the_work_of_a_web_server(guest):
    stage = Stage(guest)
    stage.file("page")
    log = stage.one("open", f"{stage.folder}/log", CREATE | os.O_APPEND, 0o600)
    a, c = stage.children()
    with guest.slow_disk():
        a.perform(*guest.flush(), write(log))
        opened = call("open", f"{stage.folder}/page", os.O_RDONLY)
        c.do(opened, call("fstat", Result(0), SCRATCH), *pread(Result(0)), write(log))


def test_a_file_keeps_its_marks_when_its_inode_leaves_memory(guest):
    stage = Stage(guest)
    stage.one("close", stage.file())
    (a, b), c = stage.children(), guest.fork()
    opened = call("open", f"{stage.folder}/file", os.O_RDWR)
    (drop_caches,) = c.do(call("open", "/proc/sys/vm/drop_caches", os.O_WRONLY))
    dropper = c.fork()
    with guest.slow_disk():
        a.perform(opened, *guest.flush(), pwrite(Result(0)), call("close", Result(0)))
        dropper.perform(call("sync"))
        c.perform(call("write", drop_caches, "3", 1))
        assert_answers(b)
        b.perform(opened, *pread(Result(0)))
        assert_is_held(b)
    assert b.last_reply()[-1] == 1


def test_a_connection_does_not_inherit_a_clean_slate_from_a_reused_port(guest):
    """Both connections have the same ports, and only the second one's writer has flushed."""
    stage = Stage(guest)
    server, source = inet("127.0.0.1", 19000), inet("127.0.0.1", 19001)
    listener = stage.listener(server)
    a, b = stage.children()
    abort = struct.pack("ii", 1, 0)
    connect_and_write = [
        call("socket", socket.AF_INET, socket.SOCK_STREAM, 0),
        call("setsockopt", Result(0), socket.SOL_SOCKET, socket.SO_LINGER, abort, 8),
        call("bind", Result(0), source, 16),
        call("connect", Result(0), server, 16),
        write(Result(0)),
    ]
    accept_and_read = [call("accept", listener, 0, 0), call("read", Result(0), SCRATCH, 1)]
    first, *_ = a.do(*connect_and_write)
    b.do(*accept_and_read)
    a.do(call("close", first))
    with guest.slow_disk():
        a.perform(*guest.flush())
        assert_answers(b)
        a.perform(*connect_and_write)
        b.perform(*accept_and_read)
        assert_is_held(b)
    assert b.last_reply()[-1] == 1


def ring_request(actor, operation, fd):
    """Sets up an io_uring, and returns the steps that submit this operation on one byte."""
    parameters = SCRATCH + PAGE
    ring, offsets = actor.do(call("io_uring_setup", 1, parameters), step("peek", parameters + 40))
    queue, entries = actor.do(
        map_page(ring), call("mmap", 0, PAGE, READ_WRITE, mmap.MAP_SHARED, ring, 0x10000000)
    )
    buffer = (0, 0) if operation == RING_CLOSE else (SCRATCH, 1)
    request = struct.pack("BBHiQQI", operation, 0, 0, fd, 0, *buffer)
    tail = queue + (offsets >> 32)
    return [
        step("poke", entries, request),
        store(tail),
        call("io_uring_enter", ring, 1, 1, 1, 0, 0),
    ]


@pytest.mark.long
def test_the_tracker_gives_up_at_a_splice_of_io_uring(guest):
    actor = guest.fork()
    _, writer = actor.pair("pipe")
    for operation, state in (RING_WRITE, "on"), (RING_SPLICE, "fallback"):
        actor.do(step("poke", SCRATCH + PAGE, bytes(120)))
        actor.do(*ring_request(actor, operation, writer))
        assert guest.command("status")["tracker"] == state
    assert "io_uring" in guest.command("status")["reason"]
    guest.start_afresh()
    guest.vm.agent.run("while [ $(pidof actor | wc -w) -gt 1 ]; do sleep 0.1; done")
    restart(guest)


@pytest.mark.parametrize(("operation", "heard"), [(RING_WRITE, 1), (RING_CLOSE, 0)])
def test_a_user_of_io_uring_is_taken_to_know_everything(guest, operation, heard):
    stage = Stage(guest)
    reader, writer = stage.parent.pair("pipe")
    channel = stage.with_sole_owner(writer, [], [])
    a, b, c, flusher = channel.a, channel.b, guest.fork(), guest.fork()
    submit = ring_request(a, operation, writer)
    with guest.slow_disk():
        flusher.perform(*guest.flush())
        a.perform(*submit)
        assert_answers(b)
        b.perform(read(reader))
        assert_answers(c)
        assert_is_held(a)
        assert_is_held(b)
    assert b.last_reply() == [heard]


@pytest.mark.parametrize("limit", ["select", "poll", "path"])
def test_a_caller_past_a_limit_is_taken_to_know_everything(guest, limit):
    parent = guest.fork()
    _, writable = parent.pair("pipe")

    def use(excess):
        if limit == "select":
            return call("select", 4096 + excess, 0, (1 << writable).to_bytes(520, "little"), 0, 0)
        if limit == "poll":
            return call("poll", polled, 4096 + excess, 0)
        return call("access", "/tmp/deep" + "/d" * (29 + excess), 0)

    # The other entries are zeroes, which ask nothing of descriptor 0.
    polled = SCRATCH + PAGE
    parent.do(
        step("poke", polled, struct.pack("ihh", writable, select.POLLOUT, 0)),
        call("setrlimit", resource.RLIMIT_NOFILE, struct.pack("QQ", 8192, 8192)),
    )

    guest.vm.agent.run(f"mkdir -p /tmp/deep{'/d' * 40}")
    a, within, beyond = (parent.fork() for _ in range(3))
    with guest.slow_disk():
        a.perform(*guest.flush())
        within.perform(use(0))
        beyond.perform(use(1))
        assert_answers(within)
        assert_is_held(beyond)


def test_a_32_bit_flush_holds_everyone(guest):
    stage = Stage(guest)
    fd = stage.file()
    a, c = stage.children()
    with guest.slow_disk():
        a.perform(pwrite(fd), step("i386", 118, fd))
        c.perform()
        assert_is_held(a)
        assert_is_held(c)
    assert a.last_reply() == [1, 0]


@pytest.mark.long
@pytest.mark.parametrize("name", CHANNELS)
@pytest.mark.parametrize("series", OTHER_SERIES)
def test_every_channel_on_the_other_kernels(start_guest, series, name):
    guest = crowded_guest(start_guest, series)
    check_channel(guest, name, b_waits=True)
    check_channel(guest, name, b_waits=False)
    assert guest.command("status")["skipped-hooks"] == 0
