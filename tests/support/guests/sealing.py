# SPDX-License-Identifier: GPL-2.0-or-later
"""A VM without a guest system that seals keys in its TPM."""

from contextlib import contextmanager

from lab.host import wait_for
from lab.machines.devices import Args
from lab.machines.tpm import Swtpm
from lab.machines.vm import start
from lab.qtest.bus import Bus
from lab.qtest.guest import BareMachine
from lab.qtest.tpm import Tpm
from tests.support.guests.historic import Historic

KEY, OTHER_KEY = b"the-key-of-the-first-volume", b"the-key-of-the-second-volume"


def keys_of(tpm):
    return tpm.unseal(0), tpm.unseal(1)


class Sealer(Historic):
    """`tpm` has Swtpm's options."""

    def __init__(self, folder, *more, tpm=None, formats=("qcow2",), **properties):
        self.folder = folder
        self.swtpm = Swtpm(folder / "swtpm", **tpm or {})
        self.journal = folder / "disk.qcow2.specvm-journal"
        super().__init__(folder, self.swtpm, *more, formats=formats, **properties)
        self.callback(self.swtpm.end)

    @property
    def tpm(self):
        return self.tpm_of(self)

    def tpm_of(self, branch):
        return Tpm(branch.guest.bus, self.swtpm.model)

    def keys(self):
        return keys_of(self.tpm)

    def boot(self):
        self.start().tpm.start_up()
        return self

    def start_with(self, *words):
        """With these arguments for this one start."""
        self.devices.append(Args(words))
        try:
            return self.start()
        finally:
            self.devices.pop()

    def crash(self):
        self.vm.kill()
        self.swtpm.end()

    def tell(self, is_hopeless=lambda: False):
        """Return once an outsider has heard from the guest as it is now. False if none will."""
        uart = self.guest.ports["uart"]
        uart.say("done")

        def outcome():
            self.guest.step(0.01)
            return uart.outside.receive(0) or is_hopeless()

        return wait_for(outcome, "the guest's output") == "done"

    @contextmanager
    def without_specvm(self):
        """The TPM, for a QEMU that knows only swtpm's own state."""
        with start(BareMachine(devices=[self.swtpm], speculation=None)) as vm:
            yield Tpm(Bus(vm), self.swtpm.model).start_up()
            vm.quit()

    def keys_in_swtpm(self):
        with self.without_specvm() as tpm:
            return keys_of(tpm)

    def files_with(self, text):
        files = (path for path in self.folder.rglob("*") if path.is_file())
        return sorted(path.name for path in files if text in path.read_bytes())
