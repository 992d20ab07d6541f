# SPDX-License-Identifier: GPL-2.0-or-later
"""The emulated host itself, on which the tests under KVM rest."""

import pytest

from lab.host import LabError
from lab.hosts import nested
from lab.programs.spinner import spinner_binary

pytestmark = pytest.mark.own_host


def test_host_keeps_taking_interrupts_and_a_hang_is_noticed(monkeypatch):
    spinner = spinner_binary()
    with nested.nested_host(512, cpus=2) as host:
        # QEMU 10.0 without our series hangs here within seconds.
        assert int(host.run(str(spinner), "5")) > 100

        monkeypatch.setattr(nested, "_CHECK_EVERY", 1)
        monkeypatch.setattr(nested, "PATIENCE", 1)
        host.vm.qmp("stop")
        with pytest.raises(LabError, match="hangs"):
            host.run("true")
        host.vm.qmp("cont")
