# SPDX-License-Identifier: GPL-2.0-or-later
"""The guest of the tests of viewers, with a SPICE and a VNC viewer connected."""

import itertools
from contextlib import ExitStack, contextmanager

from lab.guests.desktop import CLIPBOARD_PORT, desktop_machine, echo_keys
from lab.guests.desktop.viewers import picture, screendump, view
from lab.host import wait_for
from lab.hosts.cluster import restored_cluster
from lab.machines.devices import Args
from lab.machines.vm import held_items

WIDTH, HEIGHT = 640, 480
# Shown only by speculations that fail. No test may ever see it.
FORBIDDEN = 251
KEY_A, KEY_S, KEY_D = 30, 31, 32


class Desk:
    """`shown` is the picture that every viewer has, when a test begins."""

    def __init__(self, pair, stack):
        self.pair = pair
        self._stack = stack
        # Above the codes of keys, and below the grey of a console.
        self._shades = itertools.cycle(range(60, 160))
        self.call("mode", WIDTH, HEIGHT, 1)
        echo_keys(self.vm)
        self.call("clipboard-open", CLIPBOARD_PORT)
        self.connect()

    @property
    def vm(self):
        return self.pair.primary

    def call(self, *words):
        return self.vm.agent.call(*words)

    def connect(self):
        self._stack.close()
        self.spice, self.vnc = self.viewers = [
            self._stack.enter_context(view(self.vm, protocol)) for protocol in ("spice", "vnc")
        ]

    def shade(self):
        return next(self._shades)

    def set_mode(self, width=WIDTH, height=HEIGHT):
        shade = self.shade()
        self.call("mode", width, height, shade)
        return picture(width, height, shade)

    def paint(self):
        shade = self.shade()
        self.call("paint", shade)
        return picture(WIDTH, HEIGHT, shade)

    def tidy(self):
        self.shown = self.set_mode()
        self.wait_picture(self.shown)
        self.forget()

    def forget(self):
        for viewer in self.viewers:
            viewer.forget()

    def wait_picture(self, expected):
        for viewer in self.viewers:
            viewer.wait_picture(expected)
        assert screendump(self.vm) == expected

    def wait_held(self, channel="display"):
        wait_for(lambda: held_items(self.vm, channel), f"output on {channel}")
        self.pictures()

    def pictures(self):
        """QEMU draws for the first, and the viewers read what has come before they answer."""
        return [screendump(self.vm), *(viewer.picture() for viewer in self.viewers)]

    def assert_picture(self, expected):
        assert self.pictures() == [expected] * 3

    def assert_picture_stays(self, expected):
        """Any other picture that is on its way would come before this change."""
        shade = self.shade()
        self.call("paint", shade, 0, 0, 8, 8)
        self.wait_picture(expected.painted(shade, 0, 0, 8, 8))

    def assert_never_told(self, line):
        for viewer in self.viewers:
            assert viewer.connected
            assert line not in viewer.news()

    def fail_over(self):
        self.pair.fail_over()
        self.connect()


@contextmanager
def desk_guest(card, sound="hda"):
    tablet = Args(["-device", "qemu-xhci", "-device", "usb-tablet"])
    with restored_cluster(desktop_machine(card, tablet, sound=sound)) as pair, ExitStack() as stack:
        desk = Desk(pair, stack)
        desk.tidy()
        yield desk
