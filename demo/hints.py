# SPDX-License-Identifier: GPL-2.0-or-later
"""With the guest tools, a web server stops waiting for the flushes of the database beside it."""

import statistics
from contextlib import ExitStack

from demo.stage import Stage
from lab.guests import guest_tools
from lab.guests.debian import POSTGRES_PORT, boot_debian, root_disk
from lab.machines.devices import Nic
from lab.machines.machine import Machine
from lab.machines.vm import LabVM
from lab.network.bystander import COMMITS_PER_SECOND, committing, page_latencies
from lab.network.clients import psql
from lab.storage import powercut
from specvm.units import format_duration

FLUSH_SECONDS = 0.03
MEASURE_SECONDS = 3


def play(stage: Stage) -> None:
    stage.title("Only what depends on a flush waits for it")
    stage.step("Install the guest tools in Debian: apt-get install ./specvm-guest-tools.deb")
    with stage.progress("building the package and the image, the first time only"):
        image = guest_tools.image()

    with ExitStack() as stack:
        stage.step("Boot it with xsync=on and the hint device. A flush costs 30 ms.")
        storage = stack.enter_context(powercut.mount(stage.folder / "storage"))
        network = Nic("net", forward=[POSTGRES_PORT, guest_tools.HTTP_PORT])
        machine = Machine(
            memory_mib=1024,
            devices=[root_disk(storage.path, image), network, storage, guest_tools.DEVICE],
            speculation={"xsync": True},
            kernel_args=guest_tools.KERNEL_ARGS,
        )
        with stage.progress("booting"):
            vm = stack.enter_context(boot_debian(machine))
        stage.check(hints(vm)["state"] == "active", "the tracker has started by itself")
        storage.set_sync_latency(FLUSH_SECONDS)

        stage.step(
            f"PostgreSQL commits {COMMITS_PER_SECOND} orders a second. Time nginx beside it."
        )
        with committing(vm):
            without = time_nginx(stage, vm, early_release=False)
            with_hints = time_nginx(stage, vm, early_release=True)
        stage.say(f"{without / with_hints:.0f} times as fast")
        stage.check(hints(vm)["early-packets"] != 0, "nginx's packets left early")

        stage.step("Now the disk stalls. The database's client must wait, and nginx's need not.")
        with psql(vm, "postgres") as client:
            client.ask("SELECT 'connected';")
            with storage.stalled_syncs("*journal"):
                client.send("INSERT INTO orders DEFAULT VALUES RETURNING 'ordered';")
                storage.wait_stalled()
                stage.check(bool(page_latencies(vm, 1)), "nginx answers")
                stage.check(client.is_silent(0), "the order is not confirmed")
            stage.check(client.receive() == "ordered", "it is, once the disk has it")


def hints(vm: LabVM) -> dict[str, object]:
    return dict(vm.qmp("query-speculation")["hints"])


def time_nginx(stage: Stage, vm: LabVM, *, early_release: bool) -> float:
    guest_tools.set_early_release(vm, early_release)
    latencies = page_latencies(vm, MEASURE_SECONDS)
    median = statistics.median(latencies)
    label = "with hints" if early_release else "without hints"
    stage.say(f"{label}: {format_duration(median)} a page, the median of {len(latencies)}")
    return median
