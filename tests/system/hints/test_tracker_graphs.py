# SPDX-License-Identifier: GPL-2.0-or-later
"""Random processes and channels, against a model of who has learnt of a flush.

The model follows data alone. The tracker may hold more replies than it says, but none fewer.
"""

import random
import signal
import socket
from collections import deque
from dataclasses import dataclass, field

import pytest

from lab.programs.actor import Actor, call, step
from tests.support.channels.stage import (
    CREATE,
    Stage,
    block_signal,
    map_page,
    pread,
    pty,
    pwrite,
    read,
    store,
    take_signal,
    write,
)
from tests.support.guests.tracked import assert_answers, tracked_guest

PROCESSES = 7
SPARES = 3
ACTS = 30


@pytest.fixture
def guest(start_guest, tracker_series):
    return start_guest(tracked_guest, tracker_series, preempt="full")


@dataclass
class Knowledge:
    """Of an address space, or of what is stored in a file."""

    of_flush: bool = False


@dataclass
class Node:
    actor: Actor
    memory: Knowledge = field(default_factory=Knowledge)
    page: tuple[int, Knowledge] | None = None  # shared with some others
    parent: "Node | None" = None
    spares: list[Actor] = field(default_factory=list)
    secrets: int = 0  # its last replies, which it sent knowing of the flush


@dataclass
class Stream:
    reader: int
    writer: int
    queued: deque = field(default_factory=deque)  # for each byte, whether its writer knew


class Graph:
    def __init__(self, guest, seed):
        self.guest, self.random, self.log = guest, random.Random(seed), []
        stage = self.stage = Stage(guest)
        parent = stage.parent
        parent.do(block_signal(signal.SIGUSR1))
        ends = [parent.pair("pipe"), parent.pair("pipe"), stage.connection(), pty(stage)[::-1]]
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            ends.append(parent.pair("socketpair", socket.AF_UNIX, kind, 0))
        self.streams = [Stream(*pair) for pair in ends]
        self.files = [(stage.file(f"file{i}"), Knowledge()) for i in range(3)]
        self.folders = [(guest.new_folder(), Knowledge()) for _ in range(2)]
        shared, content = stage.file("shared"), Knowledge()
        self.nodes = [Node(parent.fork()) for _ in range(PROCESSES)]
        self.ended = []
        for node in self.random.sample(self.nodes, 2):
            node.page = (*node.actor.do(map_page(shared)), content)
        for node in self.random.choices(self.nodes, k=SPARES):
            node.spares.append(node.actor.understudy())

    def perform(self, node, *steps, learns=False):
        node.actor.perform(*steps)
        self.replied(node, learns)

    def replied(self, node, learns):
        node.memory.of_flush |= learns
        node.secrets += node.memory.of_flush

    def flush(self, node):
        self.perform(node, *self.guest.flush(), learns=True)

    def send(self, node):
        stream = self.random.choice(self.streams)
        self.perform(node, write(stream.writer))
        stream.queued.append(node.memory.of_flush)

    def receive(self, node):
        """From a stream that has data, or else blocked until another process sends some."""
        stream = self.random.choice(self.streams)
        if stream.queued:
            self.perform(node, read(stream.reader), learns=stream.queued.popleft())
            return
        sender = self.other_than(node)
        done = node.actor.begin(read(stream.reader))
        sender.actor.start(write(stream.writer))
        self.replied(sender, False)
        node.actor.wait_flag(done)
        self.replied(node, sender.memory.of_flush)

    def write_file(self, node):
        fd, content = self.random.choice(self.files)
        self.perform(node, pwrite(fd))
        content.of_flush = node.memory.of_flush

    def read_file(self, node):
        fd, content = self.random.choice(self.files)
        self.perform(node, *pread(fd), learns=content.of_flush)

    def create(self, node):
        folder, names = self.random.choice(self.folders)
        self.perform(node, call("open", f"{folder}/{len(self.log)}", CREATE, 0o600))
        names.of_flush |= node.memory.of_flush

    def look_up(self, node):
        folder, names = self.random.choice(self.folders)
        self.perform(node, call("access", f"{folder}/1", 0), learns=names.of_flush)

    def use_memory(self, node):
        if node.page:
            address, content = node.page
            self.perform(node, step("peek", address), store(address), learns=content.of_flush)
            content.of_flush = node.memory.of_flush

    def signal(self, node):
        target = self.other_than(node)
        if target.actor.pid:
            self.perform(node, call("tkill", target.actor.pid, signal.SIGUSR1))
            self.perform(target, take_signal(signal.SIGUSR1), learns=node.memory.of_flush)

    def spawn(self, node):
        if not node.spares:
            return
        actor, verb = node.spares.pop(), self.random.choice(["fork", "thread"])
        self.perform(node, actor.hand_over(verb))
        if verb == "thread":
            self.nodes.append(Node(actor, node.memory, node.page))
        else:
            self.nodes.append(Node(actor, Knowledge(node.memory.of_flush), node.page, node))

    def exit(self, node):
        children = [child for child in self.nodes if child.parent is node]
        if children:
            child = children[0]
            self.nodes.remove(child)
            self.ended.append(child)
            child.actor.start(call("exit_group", 0))
            child.actor.unanswered -= 1
            self.perform(node, call("wait4", -1, 0, 0, 0), learns=child.memory.of_flush)

    def other_than(self, node):
        return self.random.choice([other for other in self.nodes if other is not node])

    def play(self):
        acts = [self.send, self.receive, self.receive, self.write_file, self.read_file]
        acts += [self.create, self.look_up, self.use_memory, self.signal, self.spawn, self.exit]
        self.flush(self.nodes[0])
        for _ in range(ACTS):
            act, node = self.random.choice(acts), self.random.choice(self.nodes)
            self.log.append(f"{self.nodes.index(node)}: {act.__name__}")
            act(node)

    def leaks(self):
        """The processes from which a reply came out that the model says must not."""
        for node in self.nodes:
            self.perform(node)
        # Its reply is the last to be made, so any other that may leave has left.
        assert_answers(self.guest.root)
        everyone = [*self.nodes, *self.ended]
        for node in everyone:
            while node.actor.unanswered and node.actor.reply(0) is not None:
                pass
        return [i for i, node in enumerate(everyone) if node.actor.unanswered < node.secrets]


def check_graphs(guest, seeds):
    informed = free = 0
    for seed in seeds:
        guest.start_afresh()
        graph = Graph(guest, seed)
        with guest.slow_disk():
            graph.play()
            assert not graph.leaks(), f"seed {seed}: {graph.log}"
            informed += sum(node.memory.of_flush for node in graph.nodes[1:])
            free += sum(not node.actor.unanswered for node in graph.nodes)
        for node in graph.nodes:
            node.actor.last_reply()
    print(f"{informed} processes were told, and {free} were never held")
    assert informed and free


def test_the_tracker_holds_all_that_the_model_does(guest):
    check_graphs(guest, range(8))


@pytest.mark.long
def test_so_it_does_for_many_more_graphs(guest):
    check_graphs(guest, range(100, 140))


def test_the_model_catches_a_channel_that_the_tracker_cannot_see(guest):
    """A device register, which both reach without a system call."""
    graph = Graph(guest, 0)
    a, b, *_ = (node for node in graph.nodes if not node.page)
    with guest.slow_disk():
        graph.flush(a)
        graph.perform(b, step("look"), learns=True)
        assert graph.leaks() == [graph.nodes.index(b)]
