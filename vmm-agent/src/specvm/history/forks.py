# SPDX-License-Identifier: GPL-2.0-or-later
"""Starting forks, and removing them."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from specvm.errors import CommandError, DisconnectedError, Error, MonitorError
from specvm.guest.refresh import refresh
from specvm.history.blank import Blank, Network, Shell, process_starter, remove_process, wake
from specvm.qemu import jobs
from specvm.qemu.monitor import Monitor, SocketMonitor

MOST_FORKS = 256

# More at once would only starve each other.
_STARTS_AT_ONCE = 8


def check_count(count: int) -> int:
    if not 1 <= count <= MOST_FORKS:
        raise ValueError(f"from 1 to {MOST_FORKS} forks can start at once, not {count}")
    return count


def _starter(parent: Monitor, network: Network) -> Callable[[], Shell]:
    if isinstance(parent, SocketMonitor):
        return process_starter(parent, network)
    from specvm.history.domain import domain_starter
    from specvm.virt.monitor import LibvirtMonitor

    assert isinstance(parent, LibvirtMonitor)
    return domain_starter(parent, network)


@contextmanager
def _naming(parent: Monitor) -> Iterator[None]:
    try:
        yield
    except Error as error:
        if str(error).startswith(f"{parent.name}: "):
            raise
        raise type(error)(f"{parent.name}: cannot fork: {str(error).rstrip('.')}.") from error


def start_blanks(parent: Monitor, count: int, network: Network = False) -> list[Blank]:
    """All or none."""
    if not count:
        return []
    with _naming(parent), ExitStack() as started:
        start = _starter(parent, network)

        def start_one(_: int) -> Blank:
            shell = start()
            started.callback(shell.end)
            blank = wake(shell)
            started.callback(blank.end)
            return blank

        pool = ThreadPoolExecutor(_STARTS_AT_ONCE)
        try:
            blanks = list(pool.map(start_one, range(count)))
        finally:
            pool.shutdown(cancel_futures=True)
        started.pop_all()
        return blanks


class Nursery:
    """The QEMUs that have been started ahead for one VM's forks."""

    def __init__(self, parent: Monitor) -> None:
        self._parent = parent
        self._spare: list[Blank] = []

    def prepare(self, count: int) -> None:
        self._spare += start_blanks(self._parent, max(check_count(count) - len(self._spare), 0))

    def close(self) -> None:
        while self._spare:
            self._spare.pop().end()

    def _take(self, count: int, network: Network) -> list[Blank]:
        ready = 0 if network else min(count, len(self._spare))
        fresh = start_blanks(self._parent, count - ready, network)
        return [self._spare.pop() for _ in range(ready)] + fresh

    @contextmanager
    def forks(
        self, count: int, use: str, network: Network = False, **source: object
    ) -> Iterator[Sequence[Blank]]:
        """Running forks of the state that `source` names. They end if the block raises."""
        blanks = self._take(check_count(count), network)
        try:
            jobs.share(self._parent, use, [each.socket for each in blanks], **source)
            if count == 1:
                self._await(blanks[0])
            else:
                with ThreadPoolExecutor(_STARTS_AT_ONCE) as pool:
                    list(pool.map(self._await, blanks))
            yield blanks
        except BaseException:
            for each in blanks:
                each.end()
            raise
        finally:
            for each in blanks:
                each.socket.close()

    def _await(self, blank: Blank) -> None:
        try:
            jobs.finish(blank.monitor, blank.job)
            refresh(blank.monitor)
        except DisconnectedError as error:
            raise Error(f"{self._parent.name}: cannot fork: the fork's QEMU has ended.") from error
        except (CommandError, MonitorError) as error:
            cause = str(error).removeprefix(f"{blank.monitor.name}: ")
            raise Error(f"{self._parent.name}: {cause}") from error


def remove(domain: str | os.PathLike[str], uri: str | None) -> bool:
    """End a fork, and remove all that it had. False if it is none."""
    if not isinstance(domain, str) or "/" in domain:
        return remove_process(os.fspath(domain))
    from specvm.history.domain import remove_domain

    return remove_domain(domain, uri)
