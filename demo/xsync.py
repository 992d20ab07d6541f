# SPDX-License-Identifier: GPL-2.0-or-later
"""A database on slow storage stops waiting for its flushes, and a power cut loses nothing."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from demo.stage import Stage
from lab.guests.database_guest import (
    DatabaseGuest,
    boot_databases,
    create_data_image,
    cut_power,
    data_disk,
)
from lab.machines.devices import Disk
from lab.network.lines import Lines
from lab.storage import powercut
from specvm.units import format_duration

FLUSH_SECONDS = 0.01
INSERTS = 100
XSYNC = {"xsync": True}
INSERT = "INSERT INTO orders DEFAULT VALUES;"
LAST_ORDER = "SELECT max(id) FROM orders;"


def play(stage: Stage) -> None:
    stage.title("Stop waiting for the disk, and lose nothing")
    with powercut.mount(stage.folder / "storage") as storage:
        stage.step("Take storage where a flush costs 10 ms, and a power cut forgets the rest.")
        with stage.progress("getting a disk with ext4"):
            disk = data_disk(create_data_image(storage.path / "data.img"))
        storage.settle()
        storage.set_sync_latency(FLUSH_SECONDS)

        stage.step(f"With honest flushes, a client sends SQLite {INSERTS} inserts, a commit each.")
        with database(stage, storage, disk, None) as (guest, client):
            client.ask("CREATE TABLE orders (id integer PRIMARY KEY); SELECT 'created';")
            honest = time_inserts(stage, storage, client)

        stage.step("The same with xsync=on: flushes return at once, and only the answer waits.")
        with database(stage, storage, disk, XSYNC) as (guest, client):
            stage.say(f"{honest / time_inserts(stage, storage, client):.1f} times as fast")

            stage.step("Now the client asks to hear of every commit, and the power goes.")
            client.send("\n".join([f"{INSERT} {LAST_ORDER}"] * 1000))
            heard = [int(client.receive() or 0) for _ in range(INSERTS)]
            acknowledged = max(heard + cut_power(guest, storage, [client])[0])
            stage.say(f"the last order that the client heard of is number {acknowledged}")
        storage.power_on(seed=1, keep=0.5)
        stage.say("half of the unflushed writes are lost, and some are torn")

        stage.step("Start again. The journal is replayed before the guest runs.")
        with database(stage, storage, disk, XSYNC) as (guest, client):
            stage.check(client.ask("PRAGMA integrity_check;") == "ok", "the database is sound")
            found = int(client.ask(f"SELECT count(*) FROM orders WHERE id <= {acknowledged};") or 0)
            stage.check(found == acknowledged, f"all {acknowledged} acknowledged orders are there")


@contextmanager
def database(
    stage: Stage, storage: powercut.Storage, disk: Disk, speculation: Mapping[str, object] | None
) -> Iterator[tuple[DatabaseGuest, Lines]]:
    with ExitStack() as stack:
        with stage.progress("booting"):
            guest = stack.enter_context(boot_databases(disk, speculation, storage))
            guest.mount()
            client = guest.sqlite()
        yield guest, client


def time_inserts(stage: Stage, storage: powercut.Storage, client: Lines) -> float:
    before = int(client.ask(f"{INSERT} {LAST_ORDER}") or 0)
    flushes, started = storage.counters().syncs, time.perf_counter()
    with stage.progress("inserting"):
        answer = client.ask(" ".join([*[INSERT] * INSERTS, LAST_ORDER]))
    seconds = time.perf_counter() - started
    flushes = storage.counters().syncs - flushes
    stage.check(answer == str(before + INSERTS), f"{INSERTS} orders were added")
    stage.say(f"{format_duration(seconds / INSERTS)} a commit; the storage saw {flushes} flush(es)")
    return seconds
