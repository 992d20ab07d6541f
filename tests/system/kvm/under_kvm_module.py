# SPDX-License-Identifier: GPL-2.0-or-later
"""Tests that change the host module's settings. test_host_module.py runs them, always nested."""

from pathlib import Path

from tests.support.observe import open_ids, refusal
from tests.system.kvm.under_kvm import kvm_guest

LIMIT = Path("/sys/module/specvm_cow/parameters/max_saved_mb")


def test_begin_fails_at_the_limit_of_copies_and_loses_nothing():
    with kvm_guest(cpus=1) as guest:
        vm = guest.vm
        LIMIT.write_text("4")
        before = vm.agent.call("digest")
        outer, inner = vm.begin(deadline=3600), vm.begin(deadline=3600)
        vm.agent.call("dirty", 2048)
        assert "max_saved_mb" in refusal(vm.begin)
        assert open_ids(vm) == [outer.id, inner.id]
        inner.fail()
        vm.begin().commit()
        outer.fail()
        assert vm.agent.call("digest") == before
