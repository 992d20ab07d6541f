# SPDX-License-Identifier: GPL-2.0-or-later
"""A VM without a guest system that has every kind of channel, and what outsiders see of it."""

from lab.host import wait_for
from lab.machines.devices import Nic, Serial
from lab.machines.vm import held_items
from lab.qtest.guest import bare_guest
from tests.support.observe import event_names

GATED = ["net", "uart", "virtio"]
ALLOWED = ["freenet", "freeuart"]


def bare_talker(*devices, **properties):
    ports = [Nic("net"), Serial("uart"), Serial("virtio", "virtio")]
    ports += [Nic("freenet"), Serial("freeuart")]
    return bare_guest(*ports, *devices, allow=ALLOWED, **properties)


def assert_held(guest, name):
    """QEMU writes to its sockets at once, so what it has let out is there to be read."""
    guest.bus.settle()
    assert held_items(guest.vm, name)
    assert guest.ports[name].outside.is_silent(0)


def assert_nothing_more(port):
    """Order holds within a channel, so any stray output would come before this line."""
    port.say("last")
    assert port.outside.receive() == "last"


def assert_heard_only(port, *lines):
    """The same for input."""
    port.outside.send("last")
    wait_for(lambda: "last" in port.heard(), "the last line")
    assert port.heard() == [*lines, "last"]


def numbered(text, count):
    return [f"{n} {text}" for n in range(count)]


def receive_all(port, count, sending):
    """So many lines from outside, while the guest goes on `sending`."""
    lines = []

    def has_all():
        while True:
            sending.push()
            if not (new := list(iter(lambda: port.outside.receive(0), None))):
                return len(lines) >= count
            lines.extend(new)

    wait_for(has_all, f"{count} lines from {port.id}")
    return lines


def guest_events(guest):
    """The unread events, but for specvm's own and with those that QMP's throttle has kept."""
    guest.bus.settle()
    guest.step_guest_clock(1.1)
    return [name for name in event_names(guest.vm) if not name.startswith("SPECULATION_")]
