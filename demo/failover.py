# SPDX-License-Identifier: GPL-2.0-or-later
"""A client counts on one connection while the VM's host is killed under it, twice."""

import time

from demo.stage import Stage
from lab.hosts.cluster import Cluster, cluster, frozen
from lab.hosts.supervisor import supervised
from lab.machines.devices import GUEST_ADDRESS
from lab.machines.machine import Machine
from lab.network.lan import LanNic
from lab.network.lines import Lines
from specvm.arbiter import open_arbiter
from specvm.units import format_duration

PORT = 7000
NUMBERS = 12


class Counter:
    """The client's side of the guest's counter."""

    def __init__(self, stage: Stage, connection: Lines) -> None:
        self.connection = connection
        self.heard: list[str | None] = []
        self._stage = stage

    def ask(self) -> None:
        self.connection.send("add")

    def listen(self) -> None:
        self.heard.append(self.connection.receive())

    def count(self) -> None:
        started = time.perf_counter()
        for _ in range(NUMBERS):
            self.ask()
            self.listen()
        each = format_duration((time.perf_counter() - started) / NUMBERS)
        self._stage.say(f"client: {' '.join(map(str, self.heard[-NUMBERS:]))}  ({each} a reply)")


def play(stage: Stage) -> None:
    stage.title("Kill the VM, and keep the connection")
    stage.step("Two servers and a client share a switch. On one server, a VM counts.")
    with cluster(Machine(devices=[LanNic("lan")]), booted=False) as pair:
        with stage.progress("booting"):
            pair.primary.wait_booted()
        pair.primary.agent.call("serve", PORT)
        counter = Counter(stage, pair.connect(PORT))
        stage.say(f"the client has one TCP connection to {GUEST_ADDRESS}:{PORT}")
        counter.count()

        stage.step("Protect it with a standby on the other server. The guest is not told.")
        protect(stage, pair)
        counter.count()

        stage.step("A reply leaves only when the standby has what led to it. Freeze the standby.")
        with frozen(pair.standby):
            counter.ask()
            stage.check(counter.connection.is_silent(1), "no reply for a second")
        counter.listen()
        stage.say(f"thawed, and the client hears {counter.heard[-1]}")

        stage.step("Kill the primary with SIGKILL, in the middle of a request.")
        kill_primary(stage, pair, counter)

        stage.step("What took over can be protected at once. Do that, and kill it too.")
        protect(stage, pair)
        kill_primary(stage, pair, counter)

        last = len(counter.heard)
        stage.check(
            counter.heard == [str(number) for number in range(1, last + 1)],
            f"one connection heard 1 to {last}, with no gap, repeat or reset",
        )


def protect(stage: Stage, pair: Cluster) -> None:
    arbiter = open_arbiter(pair.arbiter)
    with stage.progress("syncing while the guest runs"):
        standby = pair.protect(on_loss="wait", arbiter=arbiter.identity())
    stage.say(f"the standby is on server {pair.host_of(standby).name}")


def kill_primary(stage: Stage, pair: Cluster, counter: Counter) -> None:
    with supervised(pair) as (_, supervisor):
        started = time.perf_counter()
        with frozen(pair.primary):
            counter.ask()
            pair.primary.kill()
        counter.listen()
        gap = format_duration(time.perf_counter() - started)
        stage.say(supervisor.log())
    pair.discard(pair.promote())
    stage.say(f"{gap} later, server {pair.host_of(pair.primary).name} answers {counter.heard[-1]}")
    counter.count()
