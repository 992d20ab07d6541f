# SPDX-License-Identifier: GPL-2.0-or-later
"""qga.py PORT: the part of qemu-guest-agent's protocol that specvm uses, a request on each line.

This file runs in the guest. Cloud images lack the real agent and may be offline, but cloud-init
brings Python. So it needs only the standard library, of Python 3.8.
"""

from __future__ import annotations

import base64
import io
import itertools
import json
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

# The real agent's limits.
_MOST_CAPTURED = 16 << 20
_MOST_READ = 48 << 20
# Starts a request anew, and the reply to a sync.
_RESET = b"\xff"


def _encode(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _feed(pipe: IO[bytes], data: bytes) -> None:
    with suppress(BrokenPipeError), pipe:
        pipe.write(data)


class _Capture(threading.Thread):
    def __init__(self, pipe: IO[bytes]) -> None:
        super().__init__(daemon=True)
        self._pipe = pipe
        self.data = bytearray()
        self.truncated = False
        self.start()

    def run(self) -> None:
        with self._pipe:
            self.data += self._pipe.read(_MOST_CAPTURED)
            while self._pipe.read(1 << 16):
                self.truncated = True


class Agent:
    """The method `guest_x_y` serves the command guest-x-y."""

    def __init__(self) -> None:
        self._children: dict[int, tuple[subprocess.Popen[bytes], dict[str, _Capture]]] = {}
        self._files: dict[int, io.FileIO] = {}
        # So that a handle from before a restart does not name another file.
        self._handles = itertools.count(int(time.time() * 1000))
        self._commands: dict[str, Callable[..., object]] = {
            name.replace("_", "-"): getattr(self, name)
            for name in dir(self)
            if name.startswith("guest_")
        }

    def answer(self, line: bytes) -> bytes:
        start = b""
        reply: dict[str, object] = {}
        try:
            request = json.loads(line)
            if "id" in request:
                reply["id"] = request["id"]
            name = request["execute"]
            if name not in self._commands:
                why = f"The command {name} has not been found"
                reply["error"] = {"class": "CommandNotFound", "desc": why}
            else:
                given = request.get("arguments", {}).items()
                result = self._commands[name](**{key.replace("-", "_"): v for key, v in given})
                if name == "guest-shutdown":
                    return b""
                start = _RESET if name == "guest-sync-delimited" else b""
                reply["return"] = {} if result is None else result
        except Exception as error:  # noqa: BLE001 - no request may end the agent
            reply["error"] = {"class": "GenericError", "desc": str(error)}
        return start + json.dumps(reply).encode() + b"\n"

    def guest_ping(self) -> None:
        pass

    def guest_sync(self, id: int) -> int:
        return id

    guest_sync_delimited = guest_sync

    def guest_info(self) -> object:
        commands = [
            {"name": name, "enabled": True, "success-response": name != "guest-shutdown"}
            for name in self._commands
        ]
        return {"version": "specvm", "supported_commands": commands}

    def guest_get_osinfo(self) -> object:
        system = os.uname()
        info = {"kernel-release": system.release, "kernel-version": system.version}
        with suppress(OSError):
            for line in Path("/etc/os-release").read_text().splitlines():
                key, _, value = line.partition("=")
                if key in ("ID", "NAME", "PRETTY_NAME", "VERSION", "VERSION_ID"):
                    info[key.lower().replace("_", "-")] = value.strip("\"'")
        return {**info, "machine": system.machine}

    def guest_set_time(self, **arguments: int) -> None:
        if "time" not in arguments:
            arguments["time"] = int(Path("/sys/class/rtc/rtc0/since_epoch").read_text()) * 10**9
        time.clock_settime_ns(time.CLOCK_REALTIME, arguments["time"])

    def guest_shutdown(self, mode: str = "powerdown") -> None:
        verb = {"powerdown": "poweroff", "halt": "halt", "reboot": "reboot"}[mode]
        subprocess.run(["systemctl", "--no-block", verb], check=True)

    def guest_exec(
        self,
        path: str,
        arg: list[str] | None = None,
        env: list[str] | None = None,
        input_data: str | None = None,
        capture_output: bool = False,
    ) -> object:
        input = None if input_data is None else base64.b64decode(input_data)
        output = subprocess.PIPE if capture_output else subprocess.DEVNULL
        child = subprocess.Popen(
            [path, *(arg or [])],
            env=None if env is None else dict(each.split("=", 1) for each in env),
            stdin=subprocess.DEVNULL if input is None else subprocess.PIPE,
            stdout=output,
            stderr=output,
            # A command that signals its own process group must not hit the agent.
            start_new_session=True,
        )
        if child.stdin:
            threading.Thread(target=_feed, args=(child.stdin, input), daemon=True).start()
        pipes = {"out": child.stdout, "err": child.stderr}
        self._children[child.pid] = child, {n: _Capture(pipe) for n, pipe in pipes.items() if pipe}
        return {"pid": child.pid}

    def guest_exec_status(self, pid: int) -> object:
        if pid not in self._children:
            raise ValueError(f"PID {pid} does not exist")
        child, captures = self._children[pid]
        # Not reaped before its output is whole, or another child could get its pid.
        if any(each.is_alive() for each in captures.values()) or child.poll() is None:
            return {"exited": False}
        del self._children[pid]
        status: dict[str, object] = {"exited": True}
        status["signal" if child.returncode < 0 else "exitcode"] = abs(child.returncode)
        for name, capture in captures.items():
            if capture.data:
                status[f"{name}-data"] = _encode(capture.data)
                status[f"{name}-truncated"] = capture.truncated
        return status

    def _file(self, handle: int) -> io.FileIO:
        if handle not in self._files:
            raise ValueError(f"handle '{handle}' has not been found")
        return self._files[handle]

    def guest_file_open(self, path: str, mode: str = "r") -> int:
        def opener(path: str, flags: int) -> int:
            # A pipe or a terminal must not stop the agent.
            return os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666)

        handle = next(self._handles)
        self._files[handle] = io.FileIO(path, mode, opener=opener)
        return handle

    def guest_file_read(self, handle: int, count: int = 4096) -> object:
        if not 0 <= count <= _MOST_READ:
            raise ValueError(f"value '{count}' is invalid for argument count")
        data, piece = b"", None
        while len(data) < count and (piece := self._file(handle).read(count - len(data))):
            data += piece
        return {"count": len(data), "buf-b64": _encode(data), "eof": piece == b""}

    def guest_file_write(self, handle: int, buf_b64: str, count: int | None = None) -> object:
        data, done = base64.b64decode(buf_b64)[:count], 0
        while done < len(data) and (written := self._file(handle).write(data[done:])):
            done += written
        return {"count": done, "eof": False}

    def guest_file_seek(self, handle: int, offset: int, whence: Any) -> object:
        origin = {"set": os.SEEK_SET, "cur": os.SEEK_CUR, "end": os.SEEK_END}.get(whence, whence)
        return {"position": self._file(handle).seek(offset, origin), "eof": False}

    def guest_file_flush(self, handle: int) -> None:
        self._file(handle).flush()

    def guest_file_close(self, handle: int) -> None:
        self._file(handle).close()
        del self._files[handle]


def _requests(port: int) -> Iterator[bytes]:
    # Without a client on the host, the port is always at its end. Only an edge tells of news.
    news = select.epoll()
    news.register(port, select.EPOLLIN | select.EPOLLET)
    pending = bytearray()
    while True:
        data = os.read(port, 1 << 16)
        if not data:
            news.poll(1)
        pending += data
        if b"\n" in data:
            *lines, pending = pending.split(b"\n")
            yield from filter(None, (bytes(line).rpartition(_RESET)[2].strip() for line in lines))


def serve(port: int) -> None:
    agent = Agent()
    for request in _requests(port):
        reply = memoryview(agent.answer(request))
        while reply:
            reply = reply[os.write(port, reply) :]


if __name__ == "__main__":
    serve(os.open(sys.argv[1], os.O_RDWR))
