# SPDX-License-Identifier: GPL-2.0-or-later
"""A service is talked into saying a secret, and is rolled back before anybody hears it."""

import queue
import secrets
from contextlib import ExitStack

from demo.stage import Stage
from lab.guests.service import Service
from lab.host import PATIENCE
from lab.machines.devices import Serial
from lab.machines.machine import Machine
from lab.machines.vm import boot
from specvm.verify import Incident, Secrets


def play(stage: Stage) -> None:
    stage.title("Check all output before it leaves")
    token = f"token-{secrets.token_hex(8)}"
    incidents: queue.SimpleQueue[Incident] = queue.SimpleQueue()
    with ExitStack() as stack:
        stage.step("A service in the guest counts orders, and repeats what it does not understand.")
        with stage.progress("booting"):
            vm = stack.enter_context(boot(Machine(devices=[Serial("client", "virtio")])))
        client = Service(vm, "/dev/port2", "client").outside
        stage.check(client.ask(token) == token, f"without a verifier, it says {token}")

        stage.step("Scan its output for that token. The guest runs on during each scan.")
        scan = Secrets({"the token": token.encode()})
        # With long intervals a request shares one with its answer, and a rollback forgets both.
        stack.enter_context(
            vm.verify([scan], on_incident=incidents.put, evidence=stage.folder, interval=60)
        )
        orders = [client.ask("add") for _ in range(3)]
        stage.check(orders == ["1", "2", "3"], "three orders are confirmed")

        stage.step("Make it say the token again.")
        client.send(token)
        incident = incidents.get(timeout=PATIENCE)
        for _, finding in incident.findings:
            stage.say(f"found {finding.rule} in {finding.place}, and rolled back")
        stage.check(client.is_silent(1), "the client hears nothing")
        stage.check(incident.evidence is not None, "the interval is saved as evidence")
        stage.check(client.ask("add") == "4", "the service goes on, and has lost no order")
