# SPDX-License-Identifier: GPL-2.0-or-later
"""What a user waits for through libvirt: the library's calls, and commands as whole processes."""

import sys
from pathlib import Path

from benchmarks.checkpoint import Samples
from benchmarks.loads.plan import Plan
from benchmarks.result import Figures
from lab.host import run
from lab.hosts.libvirt_guest import commanded_domain
from lab.hosts.libvirt_host import libvirt_host
from lab.network.lan import network

_NAME = "bench"


def measure(figures: Figures, plan: Plan) -> None:
    samples = Samples()
    with (
        network() as lan,
        libvirt_host(lan.servers[0]) as host,
        commanded_domain(host, _NAME) as guest,
        guest.connect() as vm,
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
