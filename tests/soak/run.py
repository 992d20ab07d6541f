# SPDX-License-Identifier: GPL-2.0-or-later
"""One soak: set up, take the steps, and see that the VM recovers from each."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from tests.soak.checker import Checker, Violation, history
from tests.soak.clients import EVERYONE, Clients
from tests.soak.crew import Crew
from tests.soak.faults import BLOWS, HARDSHIPS, Scene
from tests.soak.schedule import Step
from tests.soak.site import Site, log, site
from tests.soak.speculator import Speculator
from tests.soak.verification import keep_verified


def soak(
    steps: Iterable[Step],
    seed: int,
    evidence: Path,
    *,
    enable: Sequence[str] = (),
) -> Counter[str]:
    """Returns how often each thing has happened, or raises Violation.

    More options for `specvm enable` let a control break promises.
    """
    evidence.mkdir(parents=True, exist_ok=True)
    with (
        _logged(log, evidence / "steps.log"),
        _logged(history, evidence / "history.log"),
        site(enable) as place,
        closing(Crew()) as crew,
    ):
        log.info("seed %d: booting", seed)
        try:
            return _Soak(place, crew, seed).run(steps)
        except Exception as error:
            log.error("failed: %s", error)
            place.save_state(evidence)
            raise
        finally:
            place.save_logs(evidence)


class _Soak:
    def __init__(self, place: Site, crew: Crew, seed: int) -> None:
        self._site = place
        self._crew = crew
        self._checker = Checker()
        self._clients = Clients(place.network.client, crew, self._checker)
        self._speculator = Speculator(place, crew, self._checker, seed)

    def run(self, steps: Iterable[Step]) -> Counter[str]:
        self._site.sides[0].guest.virsh("start")
        self._clients.start({side.name: side.tick_log for side in self._site.sides})
        self._crew.expect(lambda: all(map(self._checker.progress().get, EVERYONE)), "the boot")
        self._crew.start(lambda: keep_verified(self._site, self._crew))
        self._site.protect()
        self._crew.start(self._speculator.run)
        self._await_health()
        for step in steps:
            self._crew.sleep(step.rest)
            scene = self._await_protection()
            log.info("step %d, with the primary on %s: %s", step.number, scene.primary.name, step)
            self._take(step, scene)
            self._await_health()
            self._checker.count("steps")
        return self._checker.progress()

    def _take(self, step: Step, scene: Scene) -> None:
        HARDSHIPS[step.hardship](scene)
        self._crew.sleep(step.lead)
        BLOWS[step.blow](scene)
        self._crew.sleep(step.length)
        self._site.mend()
        for action in scene.due:
            action()
        for side in self._site.sides:
            side.revive(step.seed)

    def _await_protection(self) -> Scene:
        found: list[Scene] = []

        def is_protected() -> bool:
            for side in self._site.sides:
                now = status.replication if (status := side.status()) else None
                if now and now.state == "protected" and now.session:
                    sides = (side, self._site.other(side))
                    found.append(Scene(self._site, self._crew, self._checker, *sides, now.session))
            return bool(found)

        self._crew.expect(is_protected, "the VM to be protected")
        return found[0]

    def _await_health(self) -> None:
        """Protected, serving everyone, with every feature at work and every row in place."""
        before = self._checker.progress()
        self._await_protection().await_service()
        self._clients.wants_audit = self._speculator.wants_finding = True
        for what in ("audits", "findings", "attempts seen", "attempts failed"):
            self._crew.expect(
                lambda: self._checker.progress()[what] > before[what],  # noqa: B023
                f"more {what}",
            )
        self._checker.allow_boot(False)
        primary = self._await_protection().primary
        if status := primary.status():
            if not status.hints or status.hints.state != "active":
                raise Violation(f"hints are not at work: {status.hints}")
            if not status.mounts or not status.mounts.count:
                raise Violation("QEMU does not know of the xsync mount")
        log.info("    healthy on %s: %s", primary.name, dict(self._checker.progress()))


@contextmanager
def _logged(logger: logging.Logger, path: Path) -> Iterator[None]:
    with closing(logging.FileHandler(path)) as handler:
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)
