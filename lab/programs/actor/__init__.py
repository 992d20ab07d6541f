# SPDX-License-Identifier: GPL-2.0-or-later
"""Guest processes that make the system calls that we dictate. actor.c has the protocol.

child = root.fork()
(fd,) = child.do(call("open", "/tmp/file", os.O_CREAT | os.O_WRONLY, 0o600))
child.perform(call("fsync", fd))  # returns when it is done, even if its reply is held
"""

import functools
import itertools
import os
import re
from pathlib import Path

from lab.guests.agent import listener
from lab.guests.initramfs import static_program
from lab.host import PATIENCE, LabError, wait_for
from lab.machines.vm import LabVM

PORT = 7000
SCRATCH = 0x10000000  # a MiB of private memory in each actor
START_ROOT = listener(PORT, f"/bin/actor listen {PORT} </dev/null")

_LISTENER = 3
_FLAG_PORT = 0x3FF


def actor_binary() -> Path:
    return static_program("actor", Path(__file__).parent)


@functools.cache
def _call_numbers() -> dict[str, str]:
    header = Path("/usr/include/x86_64-linux-gnu/asm/unistd_64.h").read_text()
    return dict(re.findall(r"#define __NR_(\w+) (\d+)", header))


class Result(int):
    """As an argument: the result of the step with this index, in the same request."""


def step(verb: str, *arguments: int | str | bytes) -> str:
    """Text and bytes are passed as pointers."""

    def word(argument: int | str | bytes) -> str:
        if isinstance(argument, int):
            return f"${argument}" if isinstance(argument, Result) else str(int(argument))
        return "x" + (argument.encode() + b"\0" if isinstance(argument, str) else argument).hex()

    return " ".join([verb, *map(word, arguments)])


def call(name: str, *arguments: int | str | bytes) -> str:
    return step(_call_numbers()[name], *arguments)


class Actor:
    """A process or thread, and our TCP connection to it."""

    _flags = itertools.cycle(range(1, 256))

    def __init__(self, vm: LabVM, family: "list[Actor]") -> None:
        self.vm = vm
        self.connection = vm.connect(PORT)
        self.unanswered = 0
        self.pid = 0
        self._family = family
        self._fd = -1
        family.append(self)

    @classmethod
    def root(cls, vm: LabVM) -> "Actor":
        """In a guest that has run START_ROOT and forwards PORT."""
        root = cls(vm, [])
        (root.pid,) = root.do(call("getpid"))
        return root

    def start(self, *steps: str) -> None:
        """Send a request, and do not wait."""
        self.connection.send(";".join(steps))
        self.unanswered += 1

    def reply(self, timeout: float = PATIENCE) -> list[int] | None:
        """The results of the oldest unanswered request, or None if they do not come."""
        line = self.connection.receive(timeout)
        if line is None:
            return None
        self.unanswered -= 1
        return [int(word) for word in line.split()]

    def last_reply(self) -> list[int]:
        """Wait for all replies."""
        results: list[int] | None = []
        while self.unanswered and results is not None:
            results = self.reply()
        if results is None:
            raise TimeoutError(f"actor {self.pid} does not answer")
        return results

    def do(self, *steps: str) -> list[int]:
        """The results of steps that must all succeed."""
        self.start(*steps)
        results = self.last_reply()
        for each, result in zip(steps, results, strict=False):
            if result < 0:
                raise LabError(f"actor {self.pid}: {each}: {os.strerror(-result)}")
        return results

    def start_flagged(self, *steps: str) -> int:
        """As `start`. The flag shows once the reply has been sent."""
        flag = next(self._flags)
        self.start(f"{flag}!{';'.join(steps)}")
        return flag

    def begin_unflagged(self, *steps: str) -> None:
        """As `start`, but returns only when the first step is about to run."""
        flag = next(self._flags)
        self.start(step("flag", flag), *steps)
        self.wait_flag(flag)

    def begin(self, *steps: str) -> int:
        """The same for `start_flagged`. Its flag may hide that of another actor."""
        flag = next(self._flags)
        done = self.start_flagged(step("flag", flag), *steps)
        self.wait_flag(flag, done)
        return done

    def wait_flag(self, *flags: int) -> None:
        def shown() -> int:
            return int(self.vm.hmp(f"i /b {_FLAG_PORT}").split("=")[1], 16)

        wait_for(lambda: shown() in flags, f"actor {self.pid} to get on")

    def perform(self, *steps: str) -> None:
        """Returns once the reply has been sent, whether or not it can leave the VM."""
        self.wait_flag(self.start_flagged(*steps))

    def understudy(self) -> "Actor":
        """A connection that this actor has accepted, for `hand_over`."""
        other = Actor(self.vm, self._family)
        (other._fd,) = self.do(call("accept", _LISTENER, 0, 0))
        return other

    def hand_over(self, verb: str = "fork") -> str:
        """The step by which a new process or "thread" takes this understudy's part."""
        return step(verb, self._fd)

    def fork(self, verb: str = "fork") -> "Actor":
        child = self.understudy()
        self.do(child.hand_over(verb))
        (child.pid,) = child.do(call("gettid"))
        return child

    def pair(self, name: str, *arguments: int) -> tuple[int, int]:
        """The two descriptors from a call such as pipe or socketpair."""
        both = self.do(call(name, *arguments, SCRATCH), step("peek", SCRATCH))[1]
        return both & 0xFFFFFFFF, both >> 32

    def dismiss_others(self) -> None:
        """End every other actor that is idle."""
        for other in self._family:
            if other is not self:
                other.connection.close()
        self._family[:] = [self]
