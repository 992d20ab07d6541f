# SPDX-License-Identifier: GPL-2.0-or-later
"""Predictions in a libvirt domain, with the manual's own controller."""

import re
import subprocess
import sys

import pytest

from lab.guests.driver import MODULE_IN_GUEST, driver_module
from lab.guests.kernel import kernel
from lab.guests.tracker import guest_command
from lab.host import PATIENCE, REPOSITORY, LabError, wait_for


def test_enable_switches_predictions_on_and_off(libvirt, define):
    guest = define("web1")
    libvirt.specvm("enable", "web1", "--no-hints")
    libvirt.specvm("enable", "web1", "--predictions")
    libvirt.specvm("enable", "web1", "--xsync")
    assert guest.xml().count("predictions=on") == 1
    for options, reason in (
        (["--no-rollback"], "needs a rollback"),
        (["--predictions", "--no-hints"], "need the hint device"),
    ):
        with pytest.raises(LabError, match=reason):
            libvirt.specvm("enable", "web1", *options)
    libvirt.specvm("enable", "web1", "--no-predictions")
    assert "specvm-pci" in guest.xml()
    assert "predictions" not in guest.xml()
    libvirt.specvm("enable", "web1", "--predictions")
    libvirt.specvm("disable", "web1")
    assert "predictions" not in guest.xml()


def test_the_manuals_controller_serves_a_domain_until_it_stops(libvirt, define):
    files = {MODULE_IN_GUEST: driver_module(kernel()), "/bin/specvm-guest": guest_command()}
    guest = define("web1", files=files)
    libvirt.specvm("enable", "web1", "--predictions", "--journal-size", "32M")
    guest.start()
    page = (REPOSITORY / "docs/predict.md").read_text()
    (program,) = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    command = [*libvirt.launcher, sys.executable, "-c", program]
    with subprocess.Popen(command, env=libvirt.environment) as controller:
        try:
            wait_for(lambda: "no controller" not in libvirt.specvm("status", "web1"), "it to start")
            ask = "specvm-guest ask address localhost; echo"
            assert (
                guest.agent.run(f"{ask}; {ask}; specvm-guest barrier").split() == ["127.0.0.1"] * 2
            )
            assert "2 asked" in libvirt.specvm("status", "web1")
        finally:
            guest.virsh("destroy")
        assert controller.wait(PATIENCE) == 0
