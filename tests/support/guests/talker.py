# SPDX-License-Identifier: GPL-2.0-or-later
"""The guest of most tests: a counter service on every kind of channel."""

from contextlib import contextmanager
from dataclasses import dataclass

from lab.guests.service import Service
from lab.machines.booted import restore
from lab.machines.devices import Args, Nic, Serial
from lab.machines.machine import Machine
from lab.machines.vm import LabVM

# Channels on which nothing is sent again, so that each loss or repeat shows.
RAW_CHANNELS = ["net", "uart", "virtio"]
GATED_CHANNELS = [*RAW_CHANNELS, "tcp"]
ALLOWED_CHANNELS = ["freenet", "freeuart"]


@dataclass
class Talker:
    vm: LabVM
    services: dict[str, Service]


def talker_machine(*devices, type="q35", **properties):
    return Machine(
        type=type,
        devices=[
            Nic("net"),
            Nic("tcp", forward=[7000]),
            Nic("freenet"),
            Serial("uart"),
            Serial("freeuart"),
            Serial("virtio", "virtio", number=2),
            Serial("spare", "virtio", number=3),
            *devices,
        ],
        speculation={"allow": ["agent", *ALLOWED_CHANNELS], **properties},
    )


def serve_all(vm):
    services = {
        "net": Service(vm, "net"),
        "tcp": Service(vm, 7000),
        "freenet": Service(vm, "freenet"),
        "uart": Service(vm, "/dev/ttyS1", "uart"),
        "freeuart": Service(vm, "/dev/ttyS2", "freeuart"),
        "virtio": Service(vm, "/dev/port2", "virtio"),
    }
    for service in services.values():
        assert service.outside.ask("get") == "0"
    return Talker(vm, services)


@contextmanager
def talker_guest(held_limit=None):
    screen_and_keys = Args(["-device", "VGA"], modules=["evdev"])
    # Hundreds of layers can outgrow so small a guest's RAM, which is the default limit.
    limits = {"layer-limit": 2 << 30} | ({"held-limit": held_limit} if held_limit else {})
    with restore(talker_machine(screen_and_keys, **limits)) as vm:
        vm.agent.call("hold", 16)
        yield serve_all(vm)
