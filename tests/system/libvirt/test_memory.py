# SPDX-License-Identifier: GPL-2.0-or-later
"""A domain's cells, DIMMs and huge pages."""

import pytest

import specvm
from tests.support.domains import edit, enable

DIMM = "<memory model='dimm'><target><size unit='MiB'>128</size><node>0</node></target></memory>"
CELL = "<numa><cell id='0' cpus='0' memory='192' unit='MiB'/></numa>"
DEVICES = """
    <interface type='user'><model type='rtl8139'/></interface>
    <input type='keyboard' bus='virtio'/><input type='mouse' bus='virtio'/>
    <input type='tablet' bus='virtio'/>"""
HUGE, MEMFD, PRIVATE = "<hugepages/>", "<source type='memfd'/>", "<access mode='private'/>"


@pytest.mark.thorough
def test_domain_that_check_passes_takes_a_dimm_and_is_forked_with_it(define):
    guest = define()
    edit(guest, "<acpi/>", "<acpi/><hyperv mode='passthrough'/>")
    edit(guest, "</cpu>", f"{CELL}</cpu><maxMemory slots='4' unit='GiB'>4</maxMemory>")
    edit(guest, "</devices>", f"{DIMM}{DEVICES}</devices>")
    assert not [each for each in specvm.check(guest.name, uri=guest.host.uri) if each.blocking]
    enable(guest)
    guest.virsh("start")
    with guest.connect() as vm:
        vm.begin().fail()
        guest.virsh("attach-device", "/dev/stdin", input=DIMM)
        vm.begin().fail()
        with vm.racing(1) as race:
            assert len(race.forks[0].qmp("query-memory-devices")) == 2


@pytest.mark.parametrize(
    ("backing", "words"),
    [
        (HUGE, []),
        (HUGE + MEMFD + PRIVATE, []),
        (HUGE + MEMFD, ["shared by default"]),
        (HUGE + "<access mode='shared'/>", ["past the output gate"]),
        (MEMFD + PRIVATE, ["cannot be rolled back"]),
        (PRIVATE, ["in a file"]),
    ],
    ids=["huge", "huge-memfd", "default-memfd", "shared", "small-memfd", "private"],
)
def test_only_private_huge_pages_may_back_ram(tmp_path, backing, words):
    path = tmp_path / "domain.xml"
    path.write_text(f"<domain type='kvm'><memoryBacking>{backing}</memoryBacking></domain>")
    for word, finding in zip(words, specvm.check(path), strict=True):
        assert word in finding.reason
