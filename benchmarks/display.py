# SPDX-License-Identifier: GPL-2.0-or-later
"""Typing in a SPICE viewer, and checkpoints with a large virtio-gpu screen.

A key's time runs from the viewer's press to the arrival of the pixels that echo it. The
peer is the same machine without the speculation object. With a disk, the guest saves
each key before the echo, on storage whose flush takes 8 ms.

The peer of a checkpoint's pause is the same guest with its screen at the smallest size.
"""

import random
import statistics
import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from benchmarks.result import Result, progress, summarize_ms
from lab.guests.desktop import desktop_machine, echo_keys
from lab.guests.desktop.viewers import view
from lab.hosts.cluster import cluster
from lab.machines.devices import Disk, create_image
from lab.machines.machine import Machine
from lab.machines.vm import LabVM, boot
from lab.storage import powercut

CARD = "virtio-vga"
FLUSH_SECONDS = 0.008
KEYS = (30, 31, 32)


def time_typing(vm: LabVM, count: int) -> list[float]:
    chance, seconds = random.Random(1), []
    vm.agent.call("mode", 1280, 800, 1)
    with view(vm, "spice") as viewer:
        viewer.wait("shade 1")
        for index in range(count):
            key = KEYS[index % len(KEYS)]
            time.sleep(chance.uniform(0.06, 0.12))
            viewer.forget()
            started = time.perf_counter()
            viewer.press(key)
            viewer.wait(f"shade {key}")
            seconds.append(time.perf_counter() - started)
    return seconds


def time_saved_typing(speculation: Mapping[str, object] | None, count: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder, powercut.mount(Path(folder)) as storage:
        disk = Disk("disk", create_image(storage.path / "disk", 8))
        with boot(replace(desktop_machine(CARD, storage, disk), speculation=speculation)) as vm:
            storage.set_sync_latency(FLUSH_SECONDS)
            echo_keys(vm, "/dev/vda")
            return time_typing(vm, count)


def time_plain_typing(machine: Machine, count: int) -> list[float]:
    with cluster(machine) as pair:
        echo_keys(pair.primary)
        if machine.speculation is not None:
            pair.protect()
        return time_typing(pair.primary, count)


def time_pauses(vm: LabVM, width: int, height: int, count: int) -> list[float]:
    seconds = []
    vm.agent.call("mode", width, height, 1)
    for index in range(count + 1):
        vm.agent.call("paint", index % 200, 0, 0, 16, 16)
        vm.begin().commit()
        seconds.append(vm.status().pause.last)
    return seconds[1:]


def run(quick: bool) -> Result:
    count, machine = 20 if quick else 200, desktop_machine(CARD)
    times = {}
    progress("typing, beside replication")
    times["typing_stock"] = time_plain_typing(replace(machine, speculation=None), count)
    times["typing_replicated"] = time_plain_typing(machine, count)
    progress("typing with a flush for each key, beside xsync")
    times["saved_typing_stock"] = time_saved_typing(None, count)
    times["saved_typing_xsync"] = time_saved_typing(
        {"xsync": True, "journal-size": 32 << 20}, count
    )
    progress("checkpoints")
    with boot(machine) as vm:
        times["pause_small_screen"] = time_pauses(vm, 64, 64, count)
        times["pause_large_screen"] = time_pauses(vm, 2560, 1440, count)

    def ratio(peer: str, ours: str) -> float:
        return statistics.median(times[peer]) / statistics.median(times[ours])

    return Result(
        ratios={
            "typing_replicated_vs_stock": ratio("typing_stock", "typing_replicated"),
            "typing_xsync_vs_stock": ratio("saved_typing_stock", "saved_typing_xsync"),
            "pause_large_vs_small_screen": ratio("pause_small_screen", "pause_large_screen"),
        },
        details={name: summarize_ms(seconds) for name, seconds in times.items()},
    )
