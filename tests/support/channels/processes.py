# SPDX-License-Identifier: GPL-2.0-or-later
"""Threads, exits and signals."""

import errno
import fcntl
import os
import signal

from lab.programs.actor import SCRATCH, call
from tests.support.channels.stage import (
    Channel,
    block_signal,
    channel,
    in_memory,
    set_handler,
    take_signal,
    u64,
    write,
)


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
