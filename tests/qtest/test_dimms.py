# SPDX-License-Identifier: GPL-2.0-or-later
"""Memory that comes and goes between speculations."""

import pytest

import specvm
from lab.host import wait_for
from lab.machines.devices import Args, Dimm, memory_slots
from lab.machines.saved import incoming
from lab.qtest.guest import BareGuest, BareMachine, bare_guest
from tests.support.guests.historic import Historic
from tests.support.observe import event_names, refusal

SELECT_SLOT, SLOT_FLAGS = 0xA00, 0xA14
PRESENT, REMOVING, EJECT = 1, 4, 8
COLD, HOT = Dimm("cold", 4), Dimm("hot", 4)


def plug(vm, dimm):
    vm.qmp("object-add", dimm.memory)
    vm.qmp("device_add", dimm.device)


def dimms(vm):
    return {each["data"]["id"]: each["data"] for each in vm.qmp("query-memory-devices")}


def fill(guest, value):
    for dimm in dimms(guest.vm).values():
        guest.bus.run([f"memset {dimm['addr']} {dimm['size']} {value}"])


def found(guest):
    """The values of each DIMM's bytes."""
    return {
        id: {*guest.bus.read(dimm["addr"], 8), *guest.bus.read(dimm["addr"] + dimm["size"] - 8, 8)}
        for id, dimm in dimms(guest.vm).items()
    }


def select(guest, id):
    guest.bus.port_out(SELECT_SLOT, dimms(guest.vm)[id]["slot"], 4)


def unplug(guest, id):
    guest.vm.qmp("device_del", {"id": id})
    select(guest, id)
    guest.bus.port_out(SLOT_FLAGS, EJECT)
    guest.vm.wait_event("DEVICE_DELETED")


def assert_rolls_back(guest, expected):
    with guest.vm.speculate() as attempt:
        fill(guest, 0xEE)
        assert found(guest) != expected
        attempt.fail()
    assert found(guest) == expected


@pytest.mark.quick
@pytest.mark.parametrize("type", ["q35", "pc"])
def test_dimms_go_back_whenever_they_came(start_guest, type):
    guest = start_guest(bare_guest, memory_slots(2), COLD, type=type)
    vm = guest.vm
    fill(guest, 1)
    assert_rolls_back(guest, {"cold": {1}})
    assert vm.status().memory.copy_on_write
    plug(vm, HOT)
    assert_rolls_back(guest, {"cold": {1}, "hot": {0}})

    fill(guest, 2)
    unplug(guest, "cold")
    assert_rolls_back(guest, {"hot": {2}})
    vm.qmp("device_add", COLD.device)
    assert_rolls_back(guest, {"cold": {2}, "hot": {2}})

    unplug(guest, "cold")
    with vm.speculate() as attempt:
        vm.qmp("object-del", {"id": "cold-ram"})
        vm.qmp("object-add", COLD.memory)
        assert "while speculation" in refusal(vm.qmp, "device_add", COLD.device)
        assert "while speculation" in refusal(vm.qmp, "device_del", {"id": "hot"})
        attempt.fail()
    guest.step(11)
    assert not vm.status().memory.copy_on_write
    vm.qmp("device_add", COLD.device)
    assert_rolls_back(guest, {"cold": {0}, "hot": {2}})


def test_dimm_that_the_guest_ejects_stays_until_the_commit(start_guest):
    guest = start_guest(bare_guest, memory_slots(1), COLD)
    vm = guest.vm
    fill(guest, 1)
    vm.qmp("device_del", {"id": "cold"})
    select(guest, "cold")
    for commits in (False, True):
        with vm.speculate() as attempt:
            assert guest.bus.port_in(SLOT_FLAGS) == PRESENT | REMOVING
            guest.bus.port_out(SLOT_FLAGS, REMOVING)
            guest.bus.port_out(SLOT_FLAGS, EJECT)
            guest.bus.settle()
            assert found(guest) == {"cold": {1}}
            assert "DEVICE_DELETED" not in event_names(vm)
            if not commits:
                attempt.fail()
    vm.wait_event("DEVICE_DELETED")
    assert not dimms(vm)


def test_standby_has_the_cells_and_the_dimm_that_was_plugged_in(launch, tmp_path):
    def cell(n):
        memory = ["-object", f"memory-backend-ram,id=cell{n},size=32M"]
        return Args([*memory, "-numa", f"node,nodeid={n},memdev=cell{n}"])

    def machine(*more):
        return BareMachine(devices=[memory_slots(2), cell(0), cell(1), *more])

    dimm, places = Dimm("hot", 4, properties={"node": 1}), (16 << 20, 48 << 20, 1 << 32)
    primary = launch(machine(), booted=False)
    guest = BareGuest(primary)
    plug(primary, dimm)
    for place in places:
        guest.bus.store(place, 7)
    with primary.speculate() as attempt:
        for place in places:
            guest.bus.store(place, 8)
        attempt.fail()

    lacking, standby = (launch(incoming(each), booted=False) for each in (machine(), machine(dimm)))
    with pytest.raises(specvm.Error, match="pc-dimm"):
        primary.replicate(lacking.standby(f"unix:{tmp_path}/lacking"), link_timeout=600)
    primary.replicate(standby.standby(f"unix:{tmp_path}/link"), link_timeout=600)
    assert "replicat" in refusal(primary.qmp, "device_del", {"id": "hot"})
    select(guest, "hot")
    guest.bus.port_out(SLOT_FLAGS, EJECT)
    assert dimms(primary)
    primary.kill()
    standby.takeover()
    guest.bus.follow(standby.channel("qtest"))
    assert [guest.bus.load(place) for place in places] == [7] * len(places)


def test_point_fits_only_the_dimms_that_it_had(tmp_path):
    with Historic(tmp_path, memory_slots(2), COLD).start() as root:
        fill(root.guest, 1)
        one = root.keep("one")
        root.fork(root, "one").assert_is(one)
        blocks = root.vm.hmp("info ramblock")
        plug(root.vm, HOT)
        fill(root.guest, 2)
        two = root.keep("two")
        fill(root.guest, 3)
        with pytest.raises(specvm.Error, match="pc-dimm"):
            root.vm.rewind("one")
        root.vm.rewind("two")
        root.assert_is(two)
        unplug(root.guest, "hot")
        root.vm.qmp("object-del", {"id": "hot-ram"})
        # The block loses its name at once, and is listed until an RCU callback frees it.
        wait_for(lambda: root.vm.hmp("info ramblock") == blocks, "QEMU to free its memory")
        root.vm.rewind("one")
        root.assert_is(one)
