# SPDX-License-Identifier: GPL-2.0-or-later
"""Power cuts at random moments, while a guest reports its flushed writes to a client.

Each VM starts on what the cut before it left, so torn tails and old laps pile up.
After a cut, both disks must hold one prefix of the history, with all that was reported.
"""

import random
from collections import Counter
from contextlib import suppress

import pytest

from lab.storage.disk_history import History
from lab.storage.disk_rig import Drive
from lab.storage.disk_script import Say
from tests.support.disk_checks import FILE_AND_NBD, MIB, XSYNC

ARRANGEMENTS = [(Drive(), Drive("qcow2")), FILE_AND_NBD, (Drive(), Drive())]


class Run:
    """One life of the VM, from its start to the cut."""

    def __init__(self, rig, guest, disks, seed):
        self.rig, self.guest, self.seed = rig, guest, seed
        self.history = History(disks, seed)
        self.chance = random.Random(seed)
        self.reported = 0
        self.tally = Counter(cuts=1)

    def workload(self, bursts):
        """Bursts of steps. Some are reported one by one, others only at their end."""
        requests = []
        for _ in range(bursts):
            if self.chance.random() < 0.1:
                requests += self.history.fill(self.chance.randrange(2))
            report = self.chance.random() < 0.5
            requests += self.history.extend(self.chance.randrange(1, 20), report=report)
            requests.append(Say(len(self.history.steps)))
        return requests

    def speculate(self):
        """A speculation that commits, fails, or stays open; which of them is returned."""
        self.guest.client.run(self.history.extend(self.chance.randrange(10)))
        self.reported = len(self.history.steps)
        attempt = self.guest.vm.begin()
        # Small enough for the smallest journal.
        self.guest.control.run(self.history.flushed_writes(self.chance.randrange(1, 12), 64))
        outcome = self.chance.choice(["commit", "commit", "fail", "fail", "open"])
        if outcome != "commit":
            self.history.forget_after(self.reported)
        if outcome != "open":
            getattr(attempt, outcome)()
        self.tally[f"speculations: {outcome}"] += 1
        return outcome

    def work_until_cut(self):
        """The power goes after a random report, or a few storage operations later."""
        client = self.guest.tcp_client() if self.chance.random() < 0.3 else self.guest.client
        client.send(self.workload(8))
        last = len(self.history.steps)
        target = self.chance.randint(self.reported + 1, last)
        while self.reported < target:
            self.reported = int(client.channel.receive())
        self.rig.storage.power_off_at(self.chance.choice([1, 2, 3, 5, 8, 20]))
        # Whatever comes out counts, even after the storage is dead.
        while self.reported < last and self.rig.storage.powered:
            self.listen(client, 0.002)
        self.listen(client, 0.01)
        self.rig.cut(self.guest, self.seed, keep=None)
        self.listen(client, 1)
        self.tally["cuts with unreported steps"] += self.reported < last

    def listen(self, client, seconds):
        with suppress(EOFError, ConnectionError):
            while (line := client.channel.receive(seconds)) and line.isdigit():
                self.reported = int(line)

    def verdict(self, disks):
        self.tally["reported steps"] += self.reported
        if self.history.prefix(disks, at_least=self.reported) is None:
            self.tally["cuts that lost data"] += 1
            found = self.history.prefix(disks)
            print(f"seed {self.seed}: {self.reported} steps reported, prefix found: {found}")
        return self.tally


def cut_repeatedly(rig, properties, seeds):
    """Returns a tally of what happened."""
    tally, run = Counter(), None
    for seed in seeds:
        with rig.run(properties) as guest:
            disks = guest.disks()
            if run:
                tally += run.verdict(disks)
            run = Run(rig, guest, disks, seed)
            rig.storage.set_sync_latency(run.chance.choice([0, 0.0005, 0.002, 0.01]))
            speculates = properties is not None and run.chance.random() < 0.3
            if speculates and run.speculate() == "open":
                rig.cut(guest, seed, keep=None)
            else:
                run.work_until_cut()
        rig.storage.set_sync_latency(0)
        if properties is not None and run.chance.random() < 0.15:
            rig.recover()
            tally += run.verdict(rig.images()) + Counter({"offline recoveries": 1})
            run = None
    if run:
        with rig.run(properties) as guest:
            tally += run.verdict(guest.disks())
    return tally


def assert_nothing_lost(rig, properties, seeds):
    tally = cut_repeatedly(rig, properties, seeds)
    print(dict(tally))
    assert tally["cuts"] == len(seeds)
    assert tally["reported steps"] > len(seeds)
    assert tally["cuts that lost data"] == 0
    rig.check_images()


def test_cache_unsafe_loses_reported_writes(make_rig):
    rig = make_rig(Drive(cache="unsafe"), Drive(cache="unsafe"))
    assert cut_repeatedly(rig, None, range(4))["cuts that lost data"] > 0


def test_honest_flushes_lose_nothing(rig):
    assert_nothing_lost(rig, None, range(4))


@pytest.mark.thorough
def test_a_vm_without_xsync_loses_nothing(rig):
    assert_nothing_lost(rig, {"journal-size": 2 * MIB}, range(10, 20))


def assert_xsync_loses_nothing(make_rig, series, cuts):
    rig = make_rig(*ARRANGEMENTS[series % len(ARRANGEMENTS)])
    size = [1, 16, 2, 4][series % 4] * MIB
    seeds = range(1000 * series, 1000 * series + cuts)
    assert_nothing_lost(rig, {**XSYNC, "journal-size": size}, seeds)


@pytest.mark.parametrize("series", range(1, 4))
@pytest.mark.thorough_cases("2", "3")
def test_xsync_loses_nothing(make_rig, series):
    assert_xsync_loses_nothing(make_rig, series, cuts=10)


@pytest.mark.long
@pytest.mark.parametrize("series", range(4, 24))
def test_xsync_loses_nothing_in_a_thousand_cuts(make_rig, series):
    assert_xsync_loses_nothing(make_rig, series, cuts=50)
