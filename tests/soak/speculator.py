# SPDX-License-Identifier: GPL-2.0-or-later
"""A controller that has the guest commit a row inside a speculation, and then keeps it or not.

Now and then it has the guest leak a secret instead, for the verifier to find and roll back.
"""

import itertools
import random
import time
from contextlib import closing, suppress

import specvm
from lab.guests.agent import Agent
from lab.host import LabError
from lab.network.lines import Lines
from tests.soak.checker import Checker, history
from tests.soak.crew import Crew
from tests.soak.guest import insert_attempt, leak_secret
from tests.soak.site import Side, Site

_LONGEST_REST = 6.0
_LONGEST_STAY = 1.0
_AGENT_TIME = 5.0
_FINDING_TIME = 10.0
_LEAK_CHANCE = 0.05
# It ends a speculation whose controller has lost libvirtd.
_DEADLINE = 30.0


class Speculator:
    def __init__(self, site: Site, crew: Crew, checker: Checker, seed: int) -> None:
        self._site = site
        self._crew = crew
        self._checker = checker
        self._chance = random.Random(seed)
        self._ids = itertools.count(1)
        self.wants_finding = False

    def run(self) -> None:
        while True:
            self._crew.sleep(1)
            if side := self._site.primary("off", "syncing", "protected"):
                try:
                    self._control(side)
                except (specvm.Error, OSError, EOFError, LabError) as error:
                    history.info("the speculator has lost %s: %s", side.name, error)

    def _control(self, side: Side) -> None:
        socket = side.host.path(side.guest.agent_socket)
        with side.connect() as vm, closing(Lines.unix(socket)) as channel:
            agent = Agent(channel)
            while True:
                self._crew.sleep(self._chance.uniform(0, _LONGEST_REST))
                leaks = self.wants_finding or self._chance.random() < _LEAK_CHANCE
                (self._leak if leaks else self._attempt)(vm, agent)

    def _leak(self, vm: specvm.VM, agent: Agent) -> None:
        """The verifier's last clean epoch may have the command already, so it has to fail."""
        before = vm.status().verification
        if not before or not before.controller or not agent.answers(_AGENT_TIME):
            return
        speculation = vm.begin(deadline=_DEADLINE)
        history.info("a secret leaks in speculation %d", speculation.id)
        agent.start("sh", leak_secret(next(self._ids)))
        deadline = time.monotonic() + _FINDING_TIME
        while time.monotonic() < deadline:
            self._crew.sleep(_LONGEST_STAY / 2)
            if (now := vm.status().verification) and now.findings > before.findings:
                self.wants_finding = False
                self._checker.count("findings")
                break
        speculation.fail()

    def _attempt(self, vm: specvm.VM, agent: Agent) -> None:
        id, speculation = next(self._ids), vm.begin(deadline=_DEADLINE)
        history.info("attempt %d is in speculation %d", id, speculation.id)
        is_inside = False
        with suppress(TimeoutError, LabError):
            agent.run(insert_attempt(id), _AGENT_TIME)
            is_inside = any(each.id == speculation.id for each in vm.status().open)
        # A request without a reply may yet run after a rollback, so that one has to commit.
        doomed = is_inside and self._chance.random() < 0.5
        if doomed:
            self._checker.doom(id)
        self._crew.sleep(self._chance.uniform(0, _LONGEST_STAY))
        if doomed:
            speculation.fail(input=self._chance.choice(("replay", "drop")))
        else:
            speculation.commit()
