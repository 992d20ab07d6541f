# SPDX-License-Identifier: GPL-2.0-or-later
"""What all arbiters share: the meaning of a claim, and a bound on the wait for it."""

import queue
import re
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from specvm.errors import ArbiterError

_SESSION = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_ROLES = {b"primary\n": "primary", b"standby\n": "standby"}
# Its record is no claim, but a random name for the store itself.
_IDENTITY = "ffffffff-ffff-ffff-ffff-ffffffffffff"
# A call to a dead NFS server never returns, and each takes a thread with it.
_MOST_CALLS = 64

Exchange = Callable[[str, bytes | None], bytes | None]
"""Given a session and perhaps a record: stores that unless the session has one, atomically.

Returns the session's record once it is durable, or None if there is none. Raises OSError.
"""


class Arbiter(ABC):
    timeout = 3.0

    def __init__(self, name: str) -> None:
        self.name = name
        self._calls = threading.BoundedSemaphore(_MOST_CALLS)

    def claim(self, session: str, role: str) -> str:
        """Return the role that has won the session: `role`, unless the other came first.

        A claim names a side and not a caller, so one whose reply was lost can be repeated,
        also by another process.
        """
        winner = self._ask(session, f"{role}\n".encode())
        if winner is None:
            raise ArbiterError(f"arbiter {self.name}: it did not keep the claim. Try again.")
        return winner

    def winner(self, session: str) -> str | None:
        """Look without claiming. None may be out of date, and gives no right to run."""
        return self._ask(session, None)

    def identity(self, *, create: bool = True) -> str | None:
        """What tells this store from any other, whatever a host calls it.

        The same path on two hosts may be two folders, and two names may lead to one etcd.
        A store that has lost its claims has lost its identity too.

        With `create` it always offers one, and so fails wherever a claim would: a store that
        is full still answers reads.
        """
        found = self._first_answer(_IDENTITY, f"{uuid.uuid4()}\n".encode() if create else None)
        if found is None and not create:
            return None
        text = (found or b"").decode(errors="replace").strip()
        if not _SESSION.fullmatch(text):
            raise ArbiterError(
                f"arbiter {self.name}: its identity is damaged. Remove its record {_IDENTITY}, "
                "then protect its VMs again."
            )
        return text

    @abstractmethod
    def _ways(self) -> Mapping[str, Exchange]:
        """Ways to the same store, by name. Any one of them will do."""

    def _ask(self, session: str, record: bytes | None) -> str | None:
        # The peer chose this, and it becomes the name of a file.
        if not _SESSION.fullmatch(session) or session == _IDENTITY:
            raise ArbiterError(f"arbiter {self.name}: {session!r} is not a session's id.")
        found = self._first_answer(session, record)
        if found is not None and found not in _ROLES:
            raise ArbiterError(
                f"arbiter {self.name}: the record of session {session} is damaged. "
                "See which side runs, and decide without the arbiter."
            )
        return None if found is None else _ROLES[found]

    def _first_answer(self, session: str, record: bytes | None) -> bytes | None:
        """Try all ways at once: the first in line may have died with the primary's host."""
        answers: queue.SimpleQueue[tuple[str, bytes | OSError | None]] = queue.SimpleQueue()

        def call(way: str, exchange: Exchange) -> None:
            try:
                answers.put((way, exchange(session, record)))
            except OSError as error:
                answers.put((way, error))
            finally:
                self._calls.release()

        ways = self._ways()
        for way in ways.items():
            if self._calls.acquire(blocking=False):
                threading.Thread(target=call, args=way, daemon=True).start()

        causes = dict.fromkeys(ways, f"no answer within {self.timeout:g} s")
        deadline = time.monotonic() + self.timeout
        for _ in ways:
            try:
                name, answer = answers.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                break
            if not isinstance(answer, OSError):
                return answer
            if not isinstance(answer, TimeoutError):
                causes[name] = answer.strerror or str(answer)
        cause = "; ".join(f"{way}: {why}" if len(ways) > 1 else why for way, why in causes.items())
        raise ArbiterError(
            f"arbiter {self.name}: {cause}. Neither side can go on alone until that is mended."
        )
