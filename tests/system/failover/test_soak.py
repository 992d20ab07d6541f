# SPDX-License-Identifier: GPL-2.0-or-later
"""A short soak, and the controls which show that its checker can fail."""

import itertools

import pytest

from lab.host import run
from tests.soak.checker import Checker, Violation
from tests.soak.faults import BLOWS, HARDSHIPS
from tests.soak.guest import NAME
from tests.soak.run import soak
from tests.soak.schedule import Step, schedule

# With this seed, a power cut keeps nothing that was not synced.
KEEP_NOTHING = 2


def real(test):
    return pytest.mark.root(pytest.mark.long(test))


def first_steps(seed, count):
    return list(itertools.islice(schedule(seed), count))


def test_seed_decides_the_schedule_and_every_fault_has_its_turn():
    steps = first_steps(7, max(len(BLOWS), len(HARDSHIPS)))
    assert steps == first_steps(7, len(steps)) != first_steps(8, len(steps))
    assert {step.blow for step in steps} == set(BLOWS)
    assert {step.hardship for step in steps} == set(HARDSHIPS)


@pytest.fixture
def checker():
    """It has seen one boot, two increments and two attempts; a third is under way."""
    checker = Checker()
    checker.connected("left", "first")
    checker.tick("a", "first", 1)
    checker.allow_boot(False)
    for value in (1, 2):
        checker.ask("left")
        checker.acknowledged("left", value)
    checker.read_attempts(checker.seen(), [1, 2])
    checker.ask("left")
    return checker


@pytest.mark.parametrize("total", [2, 3])
def test_request_under_way_at_a_power_cut_may_count_or_not(checker, total):
    checker.allow_boot()
    checker.connected("left", "second")
    checker.resume("left", total)
    checker.ask("left")
    checker.acknowledged("left", total + 1)
    assert checker.progress()["left"] == 3


BROKEN = {
    "went back": lambda c: c.resume("left", 1),
    "after 3 requests": lambda c: c.read(c.seen(), "left", 4),
    "got the reply 4": lambda c: c.acknowledged("left", 4),
    "are gone": lambda c: c.read_attempts(c.seen(), [2]),
    "ran twice": lambda c: c.read_attempts(c.seen(), [1, 2, 2]),
    "was seen: attempt 2": lambda c: c.doom(2),
    "was seen: attempt 3": lambda c: (c.doom(3), c.read_attempts(c.seen(), [1, 2, 3])),
    "lost its connection": lambda c: c.connected("left", "first"),
    "has rebooted": lambda c: c.tick("b", "second", 1),
    "repeats tick": lambda c: c.tick("b", "first", 1),
    "runs beside": lambda c: (c.allow_boot(), c.tick("b", "second", 1), c.tick("a", "first", 2)),
}


@pytest.mark.parametrize("complaint", BROKEN)
def test_checker_names_a_broken_promise(checker, complaint):
    with pytest.raises(Violation, match=complaint):
        BROKEN[complaint](checker)


@real
def test_short_soak(tmp_path):
    steps = [
        Step("full-standby-disk", "kill-primary"),
        Step("slow-link", "partition", length=12),
        Step("slow-primary-disk", "cut-both", seed=KEEP_NOTHING),
    ]
    progress = soak(steps, 1, tmp_path)
    assert (progress["steps"], progress["boots"]) == (3, 2)


@real
def test_storage_that_forgets_what_was_synced_is_noticed(tmp_path, monkeypatch):
    def forget(scene):
        storage = scene.primary.storage
        scene.primary.signal_qemu("STOP")
        run("cp", "-r", "--sparse=always", storage.path, tmp_path / "earlier")
        scene.primary.signal_qemu("CONT")
        scene.await_service()
        BLOWS["cut-both"](scene)
        storage.power_on(KEEP_NOTHING)
        run("cp", "-rT", "--sparse=always", tmp_path / "earlier", storage.path)
        storage.settle()

    monkeypatch.setitem(BLOWS, "forget", forget)
    with pytest.raises(Violation, match=r"went back|are gone"):
        soak([Step("calm", "forget")], 1, tmp_path)
    assert (tmp_path / "a-disks/data.img").exists()


@real
def test_with_an_allowed_nic_a_failed_speculation_is_noticed(tmp_path):
    with pytest.raises(Violation):
        soak([Step("calm", "none")] * 10, 1, tmp_path, enable=["--allow=net0"])


@real
def test_two_primaries_by_force_are_noticed(tmp_path, monkeypatch):
    def force_both(scene):
        for side in scene.site.sides:
            side.kill_supervisor()
        scene.site.hide_arbiter()
        scene.standby.set_cables("down")
        scene.standby.host.specvm("takeover", NAME, "--force")
        scene.primary.host.specvm("unprotect", NAME, "--force")

    monkeypatch.setitem(BLOWS, "force-both", force_both)
    with pytest.raises(Violation, match="two primaries"):
        soak([Step("calm", "force-both", length=60)], 1, tmp_path)


@real
def test_pair_that_is_never_protected_again_is_noticed(tmp_path, monkeypatch):
    def unprotect(scene):
        scene.primary.host.specvm("unprotect", NAME, "--keep-standby")
        monkeypatch.setattr("tests.soak.crew.RECOVERY_TIME", 20)

    monkeypatch.setitem(BLOWS, "unprotect", unprotect)
    with pytest.raises(Violation, match="to be protected"):
        soak([Step("calm", "unprotect")], 1, tmp_path)
