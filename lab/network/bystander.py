# SPDX-License-Identifier: GPL-2.0-or-later
"""Outside clients of a guest in which nginx stands by while PostgreSQL commits."""

import http.client
import random
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from lab.guests.guest_tools import HTTP_PORT
from lab.host import PATIENCE, LabError, wait_for
from lab.machines.vm import LabVM
from lab.network.clients import clean_environment, pgbench_command, psql

COMMITS_PER_SECOND = 50

# Enough to keep that rate if each waits for two flushes of 30 ms.
_DATABASE_CLIENTS = 8
_MEAN_THINK_SECONDS = 0.01


@contextmanager
def committing(vm: LabVM) -> Iterator[Callable[[], int]]:
    """pgbench inserts rows at a set rate, a commit each. Yields a way to count them."""
    script = vm.folder / "insert.sql"
    script.write_text("INSERT INTO orders DEFAULT VALUES;\n")
    options = [f"--client={_DATABASE_CLIENTS}", f"--rate={COMMITS_PER_SECOND}", f"--file={script}"]
    # What a stopped VM misses is skipped, and not made up for in a burst.
    options += ["--latency-limit=200", "--time=86400"]

    with psql(vm, "postgres") as observer:

        def orders() -> int:
            return int(observer.ask("SELECT coalesce(max(id), 0) FROM orders;") or "")

        observer.send("SET client_min_messages = warning;")
        observer.send("CREATE TABLE IF NOT EXISTS orders (id serial PRIMARY KEY);")
        warm = orders() + COMMITS_PER_SECOND
        with subprocess.Popen(
            pgbench_command(vm, *options), env=clean_environment(), stdout=subprocess.DEVNULL
        ) as pgbench:
            try:
                wait_for(lambda: pgbench.poll() is not None or orders() > warm, "pgbench")
                if pgbench.poll() is None:
                    yield orders
                if pgbench.poll() is not None:
                    raise LabError(f"pgbench exited with {pgbench.returncode}")
            finally:
                pgbench.kill()


def page_latencies(vm: LabVM, seconds: float, *, keep_alive: bool = True) -> list[float]:
    """Fetch nginx's front page again and again, at random moments."""
    think = random.Random(0)
    latencies = []
    port = vm.host_port(HTTP_PORT)
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        _fetch(connection)
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            if not keep_alive:
                connection.close()
            time.sleep(think.expovariate(1 / _MEAN_THINK_SECONDS))
            started = time.perf_counter()
            _fetch(connection)
            latencies.append(time.perf_counter() - started)
    return latencies


def _fetch(connection: http.client.HTTPConnection) -> None:
    connection.request("GET", "/")
    response = connection.getresponse()
    if b"nginx" not in response.read() or response.status != http.client.OK:
        raise LabError(f"nginx answered {response.status} {response.reason}")
