# SPDX-License-Identifier: GPL-2.0-or-later
"""Power cuts under real SQLite and PostgreSQL on ext4, with clients outside the VM."""

import random

import pytest

from lab.guests.database_guest import (
    DATA_DEVICE,
    boot_databases,
    create_data_image,
    cut_power,
    data_disk,
)
from lab.network import clients
from tests.support.disk_checks import MIB, XSYNC

CREATE = "CREATE TABLE IF NOT EXISTS rows (id integer PRIMARY KEY, text text); SELECT 'created';"
SUMMARY = "SELECT count(*), coalesce(max(id), 0) FROM rows;"
AHEAD = 400


def insert_until_cut(guest, storage, connections, rows, seed):
    """Each client asks for many commits ahead. Returns the last row acknowledged to each."""
    chance = random.Random(seed)
    for name, client in connections.items():
        ids = range(rows[name] + 1, rows[name] + AHEAD)
        client.send(
            "\n".join(f"INSERT INTO rows VALUES ({id}, '{id:0100}'); SELECT {id};" for id in ids)
        )
    heard = {
        name: [int(client.receive()) for _ in range(chance.randrange(10, 40))]
        for name, client in connections.items()
    }
    late = cut_power(guest, storage, connections.values())
    return {name: max(heard[name] + more) for name, more in zip(heard, late, strict=True)}


def count_rows(client):
    assert client.ask(CREATE).endswith("created")
    count, last = map(int, client.ask(SUMMARY).split("|"))
    assert count == last
    return count


def cut_and_check(storage, properties, seeds, *, unsafe=False, keep=None):
    """Returns how many acknowledged rows each database lost."""
    disk = data_disk(create_data_image(storage.path / "data.img"), unsafe=unsafe)
    storage.settle()
    storage.set_sync_latency(0.002)
    lost = dict.fromkeys(["delete", "wal", "postgresql"], 0)
    acknowledged = dict(lost)
    for seed in [*seeds, None]:
        with boot_databases(disk, properties, storage) as guest:
            # Replaying ext4's own journal is normal; anything else to mend is not.
            guest.run(f"e2fsck -p -E journal_only {DATA_DEVICE}; e2fsck -fn {DATA_DEVICE}")
            guest.mount()
            guest.postgres("start")
            with clients.psql(guest.vm, "postgres") as psql:
                psql.send("SET client_min_messages = warning;")
                connections = {mode: guest.sqlite(mode) for mode in ("delete", "wal")}
                for client in connections.values():
                    assert client.ask("PRAGMA integrity_check;") == "ok"
                connections["postgresql"] = psql
                rows = {name: count_rows(client) for name, client in connections.items()}
                guest.run("pg_amcheck --install-missing --heapallindexed --parent-check -t rows")
                for name in lost:
                    lost[name] += max(acknowledged[name] - rows[name], 0)
                if seed is not None:
                    acknowledged = insert_until_cut(guest, storage, connections, rows, seed)
                    storage.power_on(seed, keep)
    return lost


@pytest.mark.guest
@pytest.mark.thorough
def test_with_cache_unsafe_every_database_loses_commits(storage):
    assert all(cut_and_check(storage, None, [0], unsafe=True, keep=0.0).values())


@pytest.mark.parametrize(
    "seeds", [range(2), pytest.param(range(2, 14), marks=pytest.mark.long)], ids=["few", "many"]
)
@pytest.mark.guest
@pytest.mark.thorough
def test_with_xsync_no_database_loses_a_commit_or_is_harmed(storage, seeds):
    assert not any(cut_and_check(storage, {**XSYNC, "journal-size": 8 * MIB}, seeds).values())
