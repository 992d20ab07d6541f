# SPDX-License-Identifier: GPL-2.0-or-later
"""The host's end of the agent's control channel. programs/agent/control.c has the protocol."""

import itertools
import re
import time

from lab.host import PATIENCE, LabError
from lab.network.lines import Lines

_REPLY = re.compile(r"@(\d+) (\d+) ([0-9a-f]+)")


def listener(port: int, command: str) -> str:
    """Lines of shell that start `command` in the background, and wait until it has that port."""
    return f"""
{command} >/dev/null 2>&1 &
until netstat -ltn | grep -q ':{port} '; do usleep 10000; done
"""


def tcp_service(port: int, program: str, *, once: bool = False) -> str:
    """The same for a `program` that is run for each connection, or only for the first."""
    return listener(port, f"nc {'-l' if once else '-ll'} -p {port} -e {program} </dev/null")


class Agent:
    """Runs the verbs of programs/agent/*.c.

    A rollback forgets the requests since its checkpoint, and answers again one that
    was under way then. Ids keep such replies from being taken for another's.
    """

    # One series for all, because a guest can move to another QEMU.
    _ids = itertools.count(1)

    def __init__(self, channel: Lines) -> None:
        self._channel = channel
        self._replies: dict[int, bytes] = {}

    def start(self, verb: str, *args: object) -> int:
        """Send a request without waiting, and return its id."""
        request = next(self._ids)
        words = b"".join(str(word).encode() + b"\0" for word in (verb, *args))
        self._channel.send(f"\n@{request} {len(words)} {words.hex()}")
        return request

    def result(self, request: int, timeout: float = PATIENCE) -> str:
        """A request's output, stripped. LabError if it failed, TimeoutError if it is late."""
        deadline = time.monotonic() + timeout
        while request not in self._replies:
            line = self._channel.receive(deadline - time.monotonic())
            if line is None:
                raise TimeoutError(f"the guest's agent did not answer in {timeout:g} s")
            reply = _REPLY.fullmatch(line)
            if reply and len(reply[3]) == 2 * int(reply[2]):
                self._replies[int(reply[1])] = bytes.fromhex(reply[3])
        data = self._replies.pop(request)
        output = data[1:].decode(errors="replace").strip()
        if data[0]:
            raise LabError(f"exit status {data[0]} in the guest: {output}")
        return output

    def call(self, verb: str, *args: object, timeout: float = PATIENCE) -> str:
        return self.result(self.start(verb, *args), timeout)

    def run(self, script: str, timeout: float = PATIENCE) -> str:
        """Run a shell script. What it leaves in the background must redirect its output."""
        return self.call("sh", script, timeout=timeout)

    def answers(self, timeout: float) -> bool:
        try:
            self.call("echo", timeout=timeout)
        except TimeoutError:
            return False
        return True

    def wait_ready(self, timeout: float = PATIENCE) -> None:
        """Wait out a boot or a reboot, during which requests can get lost."""
        deadline = time.monotonic() + timeout
        while not self.answers(2):
            if time.monotonic() > deadline:
                raise TimeoutError(f"the guest's agent did not come up in {timeout:g} s")
