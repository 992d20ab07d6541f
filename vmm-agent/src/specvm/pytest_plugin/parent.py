# SPDX-License-Identifier: GPL-2.0-or-later
"""The VM that the tests' forks come from, which several processes may share."""

import fcntl
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from specvm.errors import CommandError, Error
from specvm.qemu.monitor import SocketMonitor
from specvm.vm import VM, connect

# Also for the wait until the other workers have had their turns.
_TIMEOUT = 120
_RUN = re.compile(r"pytest-(?P<host>.*)-(?P<pid>\d+)-\d+")


class _SharedSocket(SocketMonitor):
    """A QMP socket serves one client at a time, so this one is connected only for its turns."""

    def __init__(self, path: str) -> None:
        super().__init__(path, _TIMEOUT)
        self.close()

    def turn(self) -> closing[SocketMonitor]:
        super().__init__(self.name, _TIMEOUT)
        return closing(self)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _is_of_killed_run(point: str) -> bool:
    run = _RUN.fullmatch(point)
    if not run or run["host"] != os.uname().nodename:
        return False
    try:
        os.kill(int(run["pid"]), 0)
    except (PermissionError, OverflowError):
        return False
    except ProcessLookupError:
        return True
    return False


def forget(domain: str, uri: str | None, point: str) -> None:
    """If the VM has ended, its next run of tests does it."""
    with suppress(Error), connect(domain, uri=uri, timeout=_TIMEOUT) as vm:
        vm.forget(point)


class Parent:
    def __init__(self, domain: str, uri: str | None) -> None:
        self.has_kept = False
        self._socket = _SharedSocket(domain) if "/" in domain else None
        self._vm = VM(self._socket) if self._socket else connect(domain, uri=uri, timeout=_TIMEOUT)
        self._background = ThreadPoolExecutor(1)

    @contextmanager
    def _turn(self) -> Iterator[VM]:
        with ExitStack() as stack:
            if self._socket:
                stack.enter_context(self._socket.turn())
            yield self._vm

    def _prepare_next(self) -> None:
        """The next fork meets any error again, and reports it."""
        with self._turn() as vm:
            vm.prepare_forks(1)

    def _wait(self) -> None:
        self._background.submit(lambda: None).result()

    def keep_once(self, point: str, prepare: Callable[[VM], object]) -> None:
        """Unless another worker has. The caller keeps those out meanwhile."""
        with self._turn() as vm:
            names = [each.name for each in vm.history().points]
            for name in filter(_is_of_killed_run, names):
                with suppress(CommandError):  # another run has been quicker
                    vm.forget(name)
            if point not in names:
                prepare(vm)
                vm.keep(point, note="for the forks of a run of pytest")
        self.has_kept = True

    @contextmanager
    def forked(self, point: str, network: bool | str) -> Iterator[VM]:
        """The next one's QEMU starts while the block runs."""
        self._wait()
        with ExitStack() as stack:
            with self._turn() as vm:
                fork = stack.enter_context(vm.forked(point, network=network))
            self._background.submit(self._prepare_next)
            with fork:
                yield fork

    def close(self) -> None:
        self._background.shutdown()
        self._vm.close()
