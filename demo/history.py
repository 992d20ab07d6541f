# SPDX-License-Identifier: GPL-2.0-or-later
"""A bad change is committed and undone, and then three fixes race in forks."""

import shlex
import sys
import time
from pathlib import Path

from demo.stage import Stage
from lab.guests.agent import tcp_service
from lab.guests.qemu_ga import QemuGa, qemu_ga_files
from lab.host import run
from lab.machines.devices import Disk, Nic, create_image
from lab.machines.machine import Machine
from lab.machines.vm import LabVM, boot
from lab.network.lines import Lines
from specvm.units import format_duration

PORT = 7000
SHOP = f"""
    set -e
    mkdir -p /shop
    printf 'tea 3\\ncake 4\\n' >/shop/prices
    printf '#!/bin/sh\\nwhile read item; do grep "$item" /shop/prices || echo none; done' >/bin/shop
    chmod +x /bin/shop
    {tcp_service(PORT, "/bin/shop")}
"""
BAD_CHANGE = "echo tea 5 >/shop/prices"
CHECK = "grep -qx 'tea 5' /shop/prices && grep -qx 'cake 4' /shop/prices"
FIXES = (
    "sed -i 's/[0-9]/5/' /shop/prices",
    "sleep 600; sed -i 's/tea 3/tea 5/' /shop/prices",
    "sed -i '/^tea/s/3/5/' /shop/prices",
)


def play(stage: Stage) -> None:
    stage.title("Undo a commit, and race three fixes")
    disk = Disk("disk", create_image(stage.folder / "disk.img", 64, "raw"))
    machine = Machine(
        devices=[disk, Nic("net", forward=[PORT]), QemuGa()],
        files=qemu_ga_files(),
        speculation={"allow": ["agent", "qga"]},
    )
    stage.step("A shop in the guest tells its prices. Tea is to cost 5.")
    with boot(machine) as vm:
        vm.agent.run(SHOP)
        stage.check(prices(stage, vm.connect(PORT)) == ["tea 3", "cake 4"], "the shop is open")
        commit_and_undo(stage, vm)
        race(stage, vm)


def commit_and_undo(stage: Stage, vm: LabVM) -> None:
    stage.step("Try a change. It succeeds, so it is committed, and clients see it.")
    specvm(stage, vm, "try", "--", "sh", "-c", BAD_CHANGE)
    stage.check(prices(stage, vm.connect(PORT)) == ["tea 5", "none"], "it has lost the cake")

    stage.step("It is too late for a rollback. But try has kept a restore point: go back to it.")
    specvm(stage, vm, "history")
    specvm(stage, vm, "undo")
    stage.check(prices(stage, vm.connect(PORT)) == ["tea 3", "cake 4"], "the cake is back")


def race(stage: Stage, vm: LabVM) -> None:
    stage.step("Run three fixes, each in a fork. The first to pass the check becomes the VM.")
    client = vm.connect(PORT)
    prices(stage, client)
    stage.say("\n".join(f"fix {number}: {fix}" for number, fix in enumerate(FIXES, 1)))
    stage.say(f"check: {CHECK}")
    with stage.progress("racing"):
        raced = vm.race(
            [["sh", "-c", f"touch /shop/fix{n}; {fix}; {CHECK}"] for n, fix in enumerate(FIXES, 1)]
        )
    stage.check(raced.winner == 2, "fix 3 wins: fix 1 is wrong, and fix 2 is slow")
    now = prices(stage, client)
    stage.check(now == ["tea 5", "cake 4"], "the client sees the winner, on its old connection")
    stage.check(vm.agent.run("cd /shop; echo fix*") == "fix3", "the losers have left nothing")


def prices(stage: Stage, client: Lines) -> list[str | None]:
    answers = {item: client.ask(item) for item in ("tea", "cake")}
    stage.say("\n".join(f"client> {item}?  {answer}" for item, answer in answers.items()))
    return list(answers.values())


def specvm(stage: Stage, vm: LabVM, verb: str, *arguments: str) -> None:
    stage.say(f"$ specvm {verb} shop {shlex.join(arguments)}".rstrip())
    started = time.perf_counter()
    output = run(Path(sys.executable).parent / "specvm", verb, vm.spare_qmp, *arguments)
    stage.say(output.replace(str(vm.spare_qmp), "shop"))
    stage.say(f"({format_duration(time.perf_counter() - started)})")
