# SPDX-License-Identifier: GPL-2.0-or-later
"""Turns on the host's KSM, so test_kvm.py runs it only in a host of its own."""

import random
from pathlib import Path

import pytest

from lab.host import wait_for
from tests.support.guests.historic import PAGE, Historic

KSM = Path("/sys/kernel/mm/ksm")
PAGES = 256


def read(name):
    return int((KSM / name).read_text())


@pytest.mark.parametrize("merge", [True, False], ids=["mem-merge", "control"])
def test_equal_pages_of_unrelated_vms_are_merged(tmp_path, merge):
    data = random.Random(0).randbytes(PAGES * PAGE)
    with (
        Historic(tmp_path, formats=(), mem_merge=merge) as one,
        Historic(tmp_path, formats=(), mem_merge=True) as other,
    ):
        for each in (one, other):
            each.start()
            for at in range(0, len(data), 16 * PAGE):
                each.store(at // PAGE, data[at : at + 16 * PAGE])
        for name, value in (("pages_to_scan", 10_000), ("run", 1)):
            (KSM / name).write_text(str(value))
        scans = read("full_scans")
        wait_for(lambda: read("full_scans") > scans + 3, "KSM's scans")
        merged = int(Path(f"/proc/{one.pid}/ksm_merging_pages").read_text())
        assert (merged >= PAGES) == merge

        before, others = one.keep("merged"), other.contents()
        with one.vm.speculate() as attempt:
            one.guest.ram.dirty(PAGES)
            attempt.fail()
        one.assert_is(before)
        one.guest.ram.dirty(PAGES)
        other.assert_is(others)
        one.vm.rewind("merged")
        one.assert_is(before)
