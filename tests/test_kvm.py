# SPDX-License-Identifier: GPL-2.0-or-later
"""Begin, fail and commit under real KVM: runs under_kvm.py in the nested host."""

import re

import pytest
from under_kvm import kvm_machine

from lab.nested import DIRTY_BITMAP, DIRTY_RING, nested_host


@pytest.mark.parametrize("accelerator", [DIRTY_BITMAP, DIRTY_RING], ids=["bitmap", "ring"])
def test_speculation_works_under_kvm(accelerator, tmp_path):
    # This builds the inner guest's initramfs here, where that is quick.
    kvm_machine(tmp_path).wire(tmp_path)
    with nested_host() as host:
        report = host.pytest("-v", "tests/under_kvm.py", accelerator=accelerator, timeout=800)
    print(report)
    assert re.search(r"= \d+ passed in ", report)
