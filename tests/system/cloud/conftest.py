# SPDX-License-Identifier: GPL-2.0-or-later
"""A state folder of the test's own, whose VMs end with the test."""

import pytest

import specvm


@pytest.fixture
def vms(tmp_path, monkeypatch):
    """Its path is too long for a socket, and needs quoting everywhere."""
    state = tmp_path / ('my state, 100% "größer" ' + "x" * 60)
    monkeypatch.setenv("XDG_STATE_HOME", str(state))
    yield state / "specvm/vms"
    for record in list(state.glob("specvm/vms/*/vm.json")):
        specvm.stop(record.with_name("qmp.sock"), remove=True)
