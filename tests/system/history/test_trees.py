# SPDX-License-Identifier: GPL-2.0-or-later
"""Seeded trees of keep, rewind, fork, forget and power cut, against all RAM and disks."""

import itertools
import random
from contextlib import suppress

import pytest

import specvm
from lab.host import wait_for
from tests.support.guests.historic import point_names, remove_fork

MOST_FORKS = 3


class Tree:
    def __init__(self, root, storage, seed):
        self.root, self.storage, self.chance = root, storage, random.Random(seed)
        self.points = {root: {}}  # for each branch that runs, what its points must hold
        self.names = (f"point {n}" for n in itertools.count())

    def grow(self, steps):
        actions = [self.keep] * 4 + [self.rewind] * 3 + [self.fork, self.cut] * 2 + [self.forget]
        for _ in range(steps):
            branch = self.chance.choice([self.root, *self.points])
            for _ in range(self.chance.randint(0, 2)):
                branch.change(self.chance)
            action = self.chance.choice(actions) if self.known(branch) else self.keep
            print(action.__name__, branch.vm.name)
            action(branch)
        for branch in self.points:
            branch.assert_disks(branch.disks)
            for name in self.known(branch, automatic=False):
                branch.vm.rewind(name)
                branch.assert_is(self.points[branch][name])

    def known(self, branch, automatic=True):
        """Of the points that rewinds make, only the last few stay."""
        names = list(self.points[branch])
        named = [name for name in names if name.startswith("point")]
        return named + [name for name in names if name not in named][-2:] * automatic

    def keep(self, branch):
        name = next(self.names)
        self.points[branch][name] = branch.keep(name)

    def rewind(self, branch):
        name, present = self.chance.choice(self.known(branch)), branch.contents()
        self.points[branch][branch.vm.rewind(name).kept] = present
        branch.assert_is(self.points[branch][name])

    def forget(self, branch):
        name = self.chance.choice(self.known(branch))
        branch.vm.forget(name)
        del self.points[branch][name]
        assert name not in point_names(branch.vm)

    def fork(self, branch):
        name = self.chance.choice([None, *self.known(branch)])
        expected = self.points[branch][name] if name else branch.contents()
        fork = self.root.fork(branch, name)
        fork.assert_is(expected)
        self.points[fork] = {}
        if len(self.points) > 1 + MOST_FORKS:
            self.remove(list(self.points)[1])

    def remove(self, fork):
        del self.points[fork]
        remove_fork(fork.vm)

    def cut(self, _):
        """In the middle of a job of the root's, or of its writes."""
        root, points = self.root, self.points[self.root]
        job = self.chance.choice(["keep", "rewind", "rewind", "forget", "write"])
        name = self.chance.choice(self.known(root) or [None])
        if job == "keep" or not name:
            job, name = "keep", next(self.names)
        root.flush()
        before = root.contents()
        if job == "write":
            root.change(self.chance)
            is_done = False
        else:
            self.storage.power_off_at(self.chance.choice([*range(1, 9), *range(1, 40, 3)]))
            is_done = self.run_until_cut(job, name)
        print(f"  cut in {job} of '{name}', done: {is_done}")
        self.storage.power_off()
        root.vm.kill()
        for fork in list(self.points)[1:]:  # whose disks were on that storage too
            self.remove(fork)
        self.storage.power_off_at(0)
        self.storage.power_on(self.chance.randrange(1 << 30))
        root.start()

        found, has_point = tuple(root.read_disks()), name in point_names(root.vm)
        if job == "rewind":
            assert found == points[name].disks or (found == before.disks and not is_done)
            # The rewind's own point has made room.
            for each in [each for each in points if not each.startswith("point")]:
                del points[each]
        elif job != "write":
            assert found == before.disks
            assert has_point == (job == "keep") or not is_done
            if not has_point:
                points.pop(name, None)
            elif job == "keep":
                points[name] = before
        root.disks = [bytearray(each) for each in found]
        assert set(self.known(root)) <= set(point_names(root.vm))

    def run_until_cut(self, command, name):
        vm, state = self.root.vm, {"done": False}

        def has_ended():
            state.update(vm.qmp("speculation-await", job))
            return state["done"] or not self.storage.powered

        with suppress(specvm.CommandError):
            job = vm.qmp(f"speculation-{command}", {"name": name})
            wait_for(has_ended, "the job's end, or the cut")
        assert state["done"] or not self.storage.powered
        return state["done"]


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.thorough) for n in range(2, 40))]
)
def test_every_point_and_fork_has_what_was_kept(make, storage, seed):
    Tree(make(on=storage, xsync=bool(seed % 2)).start(), storage, seed).grow(40)


@pytest.mark.parametrize("part", ["RAM differs", "blocks differ"])
def test_control_one_changed_byte_is_noticed(root, part):
    contents = root.keep("point")
    if "RAM" in part:
        root.store(2000, b"\1")
    else:
        root.write(1, 512, b"\1" * 512)
        contents = type(contents)(root.contents().ram, contents.disks)
    with pytest.raises(AssertionError, match=part):
        root.assert_is(contents)
