# SPDX-License-Identifier: GPL-2.0-or-later
"""What a user waits for through libvirt: the library's calls, and commands as whole processes."""

import json
import os
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import libvirt
import libvirt_qemu

from benchmarks.checkpoint import Samples
from benchmarks.loads.plan import Plan
from benchmarks.result import Figures, progress
from lab.host import run
from lab.hosts.libvirt_guest import commanded_domain
from lab.hosts.libvirt_host import libvirt_host
from lab.network.lan import network

_NAME = "bench"


def _bare_exec(domain: object) -> None:
    """The least that the guest's agent needs to run a command, without output or safeguards."""

    def ask(command: str, **arguments: object) -> Any:
        request = json.dumps({"execute": command, "arguments": arguments})
        return json.loads(libvirt_qemu.qemuAgentCommand(domain, request, 60, 0))["return"]

    pid = ask("guest-exec", path="true")["pid"]
    while not ask("guest-exec-status", pid=pid)["exited"]:
        time.sleep(0.002)


def measure(figures: Figures, plan: Plan) -> None:
    if os.geteuid():
        progress("leaving out the commands: a libvirt host of their own needs root")
        return
    samples = Samples()
    with (
        network() as lan,
        libvirt_host(lan.servers[0]) as host,
        commanded_domain(host, _NAME) as guest,
        guest.connect() as vm,
        closing(libvirt.open(host.uri)) as connection,
    ):
        specvm = (Path(sys.executable).with_name("specvm"), "-c", host.uri)
        # The emulator translates the guest's part in this run.
        vm.run(["true"])
        for _ in range(plan.commands):
            with samples.timing("cycle"):
                with samples.timing("begin"):
                    attempt = vm.begin()
                with samples.timing("run"):
                    vm.run(["true"])
                with samples.timing("fail"):
                    attempt.fail()
            with vm.speculate() as attempt:
                with samples.timing("bare_exec"):
                    _bare_exec(connection.lookupByName(_NAME))
                attempt.fail()
        for _ in range(plan.commands):
            with samples.timing("virsh_domstate"):
                run("virsh", "-c", host.uri, "domstate", _NAME)
            with samples.timing("specvm_status"):
                run(*specvm, "status", _NAME)
            with samples.timing("specvm_begin"):
                id = int(run(*specvm, "begin", _NAME))
            vm.commit(id)
            with samples.timing("specvm_try"):
                run(*specvm, "try", _NAME, "--", "true")
    figures.record("commands", samples.summary())
    figures.ratios["status_vs_virsh"] = samples.median("virsh_domstate") / samples.median(
        "specvm_status"
    )
