# SPDX-License-Identifier: GPL-2.0-or-later
"""Real programs. Each function runs one for about `seconds` and returns its operations a second."""

import functools
import json
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack

from benchmarks.result import seconds_for
from benchmarks.xsync.peers import Peer
from lab.host import LabError, wait_for
from lab.network.clients import clean_environment, pgbench_command, psql
from lab.network.lines import Lines

# PostMark divides by zero if it is given fewer transactions.
_FIRST_COUNT = 10


def prepare(peer: Peer) -> None:
    peer.guest.run(
        """
        dd if=/dev/urandom of=/srv/fio bs=1M count=16 conv=fsync
        sqlite3 /srv/bench.sqlite 'CREATE TABLE rows (id integer PRIMARY KEY, text text)'
        mkdir /srv/postmark
        chattr +S +D /srv/postmark
        """
    )
    peer.guest.postgres("start")


def fio(peer: Peer, seconds: float) -> float:
    """Random writes of 4 KiB to a file, each with an fsync. The figure is fio's own."""
    report = peer.guest.run(
        "fio --name=job --filename=/srv/fio --size=16M --rw=randwrite --bs=4k --fsync=1 --thread "
        f"--time_based --runtime={round(seconds * 1000)}ms --output-format=json"
    )
    return float(json.loads(report)["jobs"][0]["write"]["iops"])


def sqlite(peer: Peer, seconds: float) -> float:
    """One insert a transaction, with SQLite's default settings, timed from outside."""
    insert = "INSERT INTO rows (text) VALUES (hex(randomblob(50)));"
    return _rate(
        lambda count: peer.guest.run(f"yes '{insert}' | head -{count} | sqlite3 /srv/bench.sqlite"),
        seconds,
    )


def postmark(peer: Peer, seconds: float) -> float:
    """Transactions, timed from outside. PostMark never syncs, so its folder is synchronous."""
    return _rate(functools.partial(run_postmark, peer), seconds)


def run_postmark(peer: Peer, count: int) -> None:
    """`count` transactions on half as many files, in /srv/postmark."""
    settings = ["location /srv/postmark", f"number {count // 2}", f"transactions {count}"]
    commands = "".join(f"set {setting}\n" for setting in settings)
    report = peer.guest.run(f"echo '{commands}run' | postmark")
    if "Error" in report or "Data:" not in report:
        raise LabError(f"PostMark failed: {report}")


class Pgbench:
    """The TPC-B-like script, from the host: each of its seven statements is a round trip.

    New connections are slow under emulation, so the clients stay connected from one
    measurement to the next, and just stall while their VM is stopped.
    """

    def __init__(self, stack: ExitStack, clients: int) -> None:
        self._stack = stack
        self._clients = clients
        self._runs: dict[str, tuple[subprocess.Popen[bytes], Lines]] = {}

    def __call__(self, peer: Peer, seconds: float) -> float:
        if peer.name not in self._runs:
            self._runs[peer.name] = self._start(peer)
        process, observer = self._runs[peer.name]
        first, started = _transactions(observer), time.perf_counter()
        time.sleep(seconds)
        count = _transactions(observer) - first
        if process.poll() is not None:
            raise LabError(f"pgbench exited with {process.returncode}")
        return count / (time.perf_counter() - started)

    def _start(self, peer: Peer) -> tuple[subprocess.Popen[bytes], Lines]:
        observer = self._stack.enter_context(psql(peer.vm, "postgres"))
        warm = _transactions(observer) + 5 * self._clients
        process = subprocess.Popen(
            pgbench_command(peer.vm, f"--client={self._clients}", "--time=86400"),
            env=clean_environment(),
            stdout=subprocess.DEVNULL,
        )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        wait_for(lambda: _transactions(observer) > warm, "pgbench to warm up")
        return process, observer


def _transactions(observer: Lines) -> int:
    """Rises by one with each transaction that wrote and has ended."""
    ended = "pg_snapshot_xmax(s)::text::bigint - (SELECT count(*) FROM pg_snapshot_xip(s))"
    return int(observer.ask(f"SELECT {ended} FROM pg_current_snapshot() AS s;") or "")


def _rate(work: Callable[[int], object], seconds: float) -> float:
    """Give a program that cannot stop by the clock more work, until it takes long enough."""
    count = _FIRST_COUNT
    while (taken := seconds_for(functools.partial(work, count))) < 0.6 * seconds:
        count = round(count * seconds / taken)
    return count / taken
