# SPDX-License-Identifier: GPL-2.0-or-later
"""Real programs. Each function runs one for about `seconds` and returns its operations a second."""

import functools
import json
import math
import re
import subprocess
from collections.abc import Callable

from benchmarks.xsync.peers import Peer, seconds_for
from lab.clients import clean_environment, pgbench_command
from lab.host import LabError

# PostMark divides by zero if it is given fewer transactions.
_FIRST_COUNT = 10
_CLIENT_SECONDS = 0.2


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

    def transact(count: int) -> None:
        settings = ["location /srv/postmark", f"number {count // 2}", f"transactions {count}"]
        commands = "".join(f"set {setting}\n" for setting in settings)
        report = peer.guest.run(f"echo '{commands}run' | postmark")
        if "Error" in report or "Data:" not in report:
            raise LabError(f"PostMark failed: {report}")

    return _rate(transact, seconds)


def pgbench(peer: Peer, seconds: float, clients: int) -> float:
    """The TPC-B-like script, from the host: each of its seven statements is a round trip."""
    # Connecting is slow under emulation. It uses up pgbench's time, but is not in its rate.
    limit = math.ceil(seconds + clients * _CLIENT_SECONDS)
    while True:
        done = subprocess.run(
            pgbench_command(peer.vm, f"--client={clients}", f"--time={limit}"),
            env=clean_environment(),
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            raise LabError(f"pgbench failed: {done.stderr}")
        found = re.search(r"connection time = ([\d.]+) ms\ntps = ([\d.]+)", done.stdout)
        if found and limit - float(found[1]) / 1000 >= seconds:
            return float(found[2])
        limit *= 2


def _rate(work: Callable[[int], object], seconds: float) -> float:
    """Give a program that cannot stop by the clock more work, until it takes long enough."""
    count = _FIRST_COUNT
    while (taken := seconds_for(functools.partial(work, count))) < 0.6 * seconds:
        count = round(count * seconds / taken)
    return count / taken
