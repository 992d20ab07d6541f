# SPDX-License-Identifier: GPL-2.0-or-later
"""Judges all that was seen outside the VM, as it comes. It knows nothing of QEMU.

A counter is a number that one client raises by one at a time, and that anyone may read.
An attempt is a row that the guest writes inside an explicit speculation.
"""

import logging
import threading
from collections import Counter
from collections.abc import Mapping, Set
from dataclasses import dataclass

history = logging.getLogger("soak.history")
history.propagate = False


class Violation(Exception):
    """A promise was broken."""


@dataclass(frozen=True)
class Seen:
    """What any later read must at least find."""

    counters: Mapping[str, int]
    attempts: Set[int]


class Checker:
    """Any thread may call it. A call that breaks a promise raises Violation."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._asked: Counter[str] = Counter()
        self._counters: Counter[str] = Counter()
        self._attempts: set[int] = set()
        self._doomed: set[int] = set()
        self._boots: list[str] = []
        self._may_boot = True
        self._connected: dict[str, str] = {}
        self._ticks: set[tuple[str, int]] = set()
        self._progress: Counter[str] = Counter()

    def progress(self) -> Counter[str]:
        """How often each thing has happened."""
        with self._lock:
            return self._progress.copy()

    def count(self, what: str) -> None:
        with self._lock:
            self._progress[what] += 1

    def seen(self) -> Seen:
        """Take this before a request is sent."""
        with self._lock:
            return Seen(dict(self._counters), frozenset(self._attempts))

    def ask(self, counter: str) -> None:
        """Its client is about to raise it."""
        with self._lock:
            self._asked[counter] += 1

    def acknowledged(self, counter: str, value: int) -> None:
        history.info("%s is raised to %d", counter, value)
        with self._lock:
            if value != self._asked[counter]:
                raise Violation(
                    f"request {self._asked[counter]} of {counter} got the reply {value}"
                )
            self._counters[counter] = value
            self._progress[counter] += 1

    def read(self, before: Seen, counter: str, value: int) -> None:
        history.info("%s reads as %d", counter, value)
        with self._lock:
            if value < (known := before.counters.get(counter, 0)):
                raise Violation(f"{counter} went back from {known} to {value}")
            if value > self._asked[counter]:
                raise Violation(f"{counter} is {value} after {self._asked[counter]} requests")
            self._counters[counter] = max(value, self._counters[counter])

    def resume(self, counter: str, value: int) -> None:
        """Its client has connected anew. The request that was under way may or may not count."""
        self.read(self.seen(), counter, value)
        with self._lock:
            self._asked[counter] = value

    def read_attempts(self, before: Seen, ids: list[int]) -> None:
        history.info("%d attempts, ending with %s", len(ids), ids[-3:])
        with self._lock:
            if len(set(ids)) < len(ids):
                raise Violation(f"an attempt ran twice: {Counter(ids).most_common(1)[0][0]}")
            if gone := before.attempts - set(ids):
                raise Violation(f"attempts were seen, and are gone: {sorted(gone)}")
            self._attempts.update(ids)
            self._progress["attempts seen"] = len(self._attempts)
            self._check_doomed()

    def doom(self, id: int) -> None:
        """This attempt was made in a speculation that will never commit."""
        history.info("attempt %d is doomed", id)
        with self._lock:
            self._doomed.add(id)
            self._progress["attempts failed"] += 1
            self._check_doomed()

    def allow_boot(self, allowed: bool = True) -> None:
        """Whether the guest's RAM may be lost, because no standby had it."""
        with self._lock:
            self._may_boot = allowed

    def connected(self, client: str, boot: str) -> None:
        history.info("%s is connected to boot %s", client, boot)
        with self._lock:
            self._note_boot(boot)
            if self._connected.get(client) == boot:
                raise Violation(f"{client} lost its connection, though the guest has not rebooted")
            self._connected[client] = boot

    def tick(self, host: str, boot: str, number: int) -> None:
        """The guest counts on a serial port, of which each host has its own.

        Two primaries would count the same numbers, or for two boots at once.
        """
        history.info("tick %d of boot %s on %s", number, boot, host)
        with self._lock:
            self._note_boot(boot)
            if (boot, number) in self._ticks:
                raise Violation(f"two primaries: {host} repeats tick {number} of boot {boot}")
            self._ticks.add((boot, number))
            self._progress["ticks"] += 1

    def _note_boot(self, boot: str) -> None:
        if boot not in self._boots:
            if not self._may_boot:
                raise Violation("the guest has rebooted, though a host still had its RAM")
            self._boots.append(boot)
            self._progress["boots"] += 1
        if boot != self._boots[-1]:
            raise Violation(f"two primaries: boot {boot} runs beside {self._boots[-1]}")

    def _check_doomed(self) -> None:
        if leaked := self._attempts & self._doomed:
            raise Violation(f"a failed speculation was seen: attempt {min(leaked)}")
