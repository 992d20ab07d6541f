# SPDX-License-Identifier: GPL-2.0-or-later
"""Requests to qemu-guest-agent, on its socket or through libvirt.

No request is ever sent twice. Replies come from the guest, and are not trusted.
"""

import json
import math
import queue
import re
import secrets
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from specvm.errors import GuestError

T = TypeVar("T")

# Seconds of silence after which the agent counts as dead.
PATIENCE = 30

_WATCH_INTERVAL = 0.2
# Two outputs of 16 MiB in base64, which is the most that the agent sends.
_LONGEST_REPLY = 48 << 20
# libvirt starts a request anew if the socket, of 208 KiB by default, does not take it at once.
LONGEST_LIBVIRT_REQUEST = 192 << 10
# Of a reply past libvirt's 4 MiB for a string, and past its 10 MiB for the agent.
_OVERSIZE_SIGNS = ("Unable to encode message payload", "No complete agent response found")
_LONGEST_COMPLAINT = 300
_UNKNOWN_PROCESS_OR_FILE = re.compile(
    r"PID \S+ does not exist|parameter 'pid'|handle '\d+' has not"
)
# Not valid in JSON: it resets the agent's parser, and starts its reply to a sync.
_RESET = b"\xff"


class RefusedError(GuestError):
    """The agent answered with an error."""


class SilentError(GuestError):
    """No answer has come, which need not be the agent's fault."""


class LostError(GuestError):
    """The agent may have restarted, so the request may or may not have taken effect."""


class ForgottenError(RefusedError, LostError):
    """The agent does not know a process or a file of ours."""


class OversizeError(GuestError):
    """The request was not sent."""


class Agent(ABC):
    """`watch` is called while a reply is awaited, and ends the wait by raising.

    An agent that restarts takes a request with it, and can be back before anyone has seen it
    go. A caller who can recover sets `doubt`: after so many seconds a request counts as lost.
    """

    # Bytes of input that one request can carry.
    most_sent: int

    def __init__(self, name: str, watch: Callable[[], object]) -> None:
        self.name = name
        self.doubt: float | None = None
        self._watch = watch

    def call(self, command: str, arguments: Mapping[str, object], kind: type[T]) -> T:
        reply = self._exchange(json.dumps({"execute": command, "arguments": arguments}))
        if isinstance(reply, dict) and "error" in reply:
            why = self.member(self.member(reply, "error", dict), "desc", str)
            raise (ForgottenError if _UNKNOWN_PROCESS_OR_FILE.search(why) else RefusedError)(
                f"{self.name}: the guest's agent refused {command}: "
                f"{why[:_LONGEST_COMPLAINT].rstrip('.')}. See its log and its --block-rpcs."
            )
        return self.member(reply, "return", kind)

    def member(self, reply: object, name: str, kind: type[T], default: T | None = None) -> T:
        value = reply.get(name, default) if isinstance(reply, dict) else None
        if not isinstance(value, kind):
            raise self.nonsense()
        return value

    def nonsense(self) -> GuestError:
        return GuestError(
            f"{self.name}: the guest's agent sent an invalid reply. Restart qemu-guest-agent."
        )

    def require_patience(self, since: float) -> None:
        if time.monotonic() - since > PATIENCE:
            raise SilentError(
                f"{self.name}: the guest's agent did not answer in {PATIENCE} s. "
                "See on the console whether the guest hangs, or restart qemu-guest-agent there."
            )

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _exchange(self, request: str) -> object: ...

    def _keep_waiting(self, since: float) -> None:
        self._watch()
        self.require_patience(since)
        if self.doubt and time.monotonic() - since > self.doubt:
            self.doubt *= 2  # the guest may only be slow
            raise LostError(f"{self.name}: the guest's agent is late. See whether it runs.")


def _parse(text: bytes | str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


class SocketAgent(Agent):
    most_sent = 1 << 20

    def __init__(self, name: str, watch: Callable[[], object], client: socket.socket) -> None:
        super().__init__(name, watch)
        self._client = client
        self._received = bytearray()
        self._in_step = False
        client.settimeout(_WATCH_INTERVAL)

    def close(self) -> None:
        self._client.close()

    def _exchange(self, request: str) -> object:
        since = time.monotonic()
        if not self._in_step:
            self._skip_old_replies(since)
        self._in_step = False
        self._send(request.encode(), since)
        reply = _parse(self._next_line(since))
        self._in_step = True
        return reply

    def _skip_old_replies(self, since: float) -> None:
        """An earlier client or a rollback may have left half a message in either direction."""
        token = secrets.randbits(31)
        sync = {"execute": "guest-sync-delimited", "arguments": {"id": token}}
        self._send(_RESET + json.dumps(sync).encode(), since)
        while _parse(self._next_line(since).rpartition(_RESET)[2]) != {"return": token}:
            self._keep_waiting(since)

    def _send(self, line: bytes, since: float) -> None:
        rest = memoryview(line + b"\n")
        while rest:
            try:
                rest = rest[self._client.send(rest) :]
            except TimeoutError:
                self._keep_waiting(since)
            except OSError:
                raise self._closed() from None

    def _next_line(self, since: float) -> bytes:
        searched = 0
        while (end := self._received.find(b"\n", searched)) < 0:
            searched = len(self._received)
            if searched > _LONGEST_REPLY:
                raise self.nonsense()
            if time.monotonic() - since > _WATCH_INTERVAL:
                self._keep_waiting(since)
            try:
                data = self._client.recv(1 << 20)
            except TimeoutError:
                continue
            except OSError:
                data = b""
            if not data:
                raise self._closed()
            self._received += data
        line = bytes(self._received[:end])
        del self._received[: end + 1]
        return line

    def _closed(self) -> GuestError:
        return GuestError(
            f"{self.name}: QEMU closed the guest agent's socket. See if it still runs."
        )


class LibvirtAgent(Agent):
    """libvirt owns the socket, and keeps the stream in step."""

    most_sent = 128 << 10

    def __init__(self, name: str, watch: Callable[[], object], domain: Any) -> None:
        super().__init__(name, watch)
        self._domain = domain

    def close(self) -> None:
        pass

    def _exchange(self, request: str) -> object:
        if len(request) > LONGEST_LIBVIRT_REQUEST:
            raise OversizeError(f"{self.name}: libvirt cannot send so large a request.")
        since = time.monotonic()
        replies: queue.SimpleQueue[object] = queue.SimpleQueue()
        # libvirt's call cannot be interrupted, and a rollback can swallow its reply.
        threading.Thread(target=lambda: replies.put(self._ask(request)), daemon=True).start()
        while True:
            try:
                reply = replies.get(timeout=_WATCH_INTERVAL)
            except queue.Empty:
                self._keep_waiting(since)
                continue
            if isinstance(reply, GuestError):
                self._keep_waiting(since)
                raise reply
            return reply

    def _ask(self, request: str) -> object:
        import libvirt
        import libvirt_qemu

        # Until then, a lost request keeps all others out.
        timeout = math.ceil(min(self.doubt or PATIENCE, PATIENCE))
        try:
            return _parse(libvirt_qemu.qemuAgentCommand(self._domain, request, timeout, 0))
        except libvirt.libvirtError as error:
            _, refused, why = str(error).partition("unable to execute QEMU agent command ")
            if refused:
                return {"error": {"desc": why.partition(": ")[2]}}
            if any(sign in str(error) for sign in _OVERSIZE_SIGNS):
                return GuestError(
                    f"{self.name}: the command's output is too large for libvirt to pass on at "
                    "once. Send it to a file, and restart qemu-guest-agent if it is not heard."
                )
            return (LostError if self.doubt else SilentError)(
                f"{self.name}: {str(error).rstrip('.')}. See whether qemu-guest-agent runs."
            )
