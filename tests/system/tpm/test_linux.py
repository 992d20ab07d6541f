# SPDX-License-Identifier: GPL-2.0-or-later
"""Linux keeps its TPM at work, after a measured boot by UEFI, through rollbacks and a takeover."""

import pytest

from lab.guests.tpm_tools import seal, tpm_tools_files, unseal
from lab.host import PATIENCE, wait_for
from lab.hosts.cluster import replication
from lab.machines.machine import Machine
from lab.machines.saved import incoming
from lab.machines.tpm import Swtpm
from tests.support.observe import assert_kernel_is_healthy

KEY = "key-of-the-volume"
# The PCR counts the turns. A command that is lost or runs twice sets it apart from the guest's sum.
BUSY = """
    export TPM2TOOLS_TCTI=device:/dev/tpmrm0
    zeroes=$(printf %064d 0); sum=$zeroes
    while [ ! -e /tmp/stop ]; do
        tpm2 pcrextend 23:sha256=$zeroes && tpm2 getrandom 32 >/dev/null || break
        sum=$(echo $sum$zeroes | xxd -r -p | sha256sum | cut -c -64); echo >>/tmp/turns
    done
    found=$(tr A-F a-f </sys/class/tpm/tpm0/pcr-sha256/23)
    [ -e /tmp/stop ] && [ $found = $sum ] && echo good || echo "$found is not $sum"
"""


def turns(vm):
    return int(vm.agent.run("wc -l </tmp/turns"))


def await_turn(vm):
    before = turns(vm)
    wait_for(lambda: turns(vm) > before or vm.agent.run("cat /tmp/result"), "the next turn")
    assert vm.agent.run("cat /tmp/result") == ""


@pytest.mark.long
@pytest.mark.parametrize("model", ["tpm-crb", "tpm-tis"])
def test_busy_tpm_loses_no_command(launch, tmp_path, request, model):
    def machine(name):
        swtpm = Swtpm(tmp_path / name, model)
        request.addfinalizer(swtpm.end)
        return Machine(firmware="uefi", memory_mib=320, devices=[swtpm], files=tpm_tools_files())

    vm = launch(machine("primary"), cold=True)
    vm.agent.run(seal(0, KEY))
    firmware = vm.agent.run("cat /sys/class/tpm/tpm0/pcr-sha256/0")
    assert firmware.strip("0\n")
    vm.agent.run(f"touch /tmp/turns; ({BUSY}) </dev/null >/tmp/result 2>&1 &")
    for turn in range(100):
        with vm.speculate() as attempt:
            if turn % 10 == 0:
                await_turn(vm)
            if turn % 3:
                attempt.fail()

    standby = launch(incoming(machine("standby")), booted=False)
    uri = f"unix:{tmp_path}/link"
    standby.qmp("speculation-standby", {"uri": uri})
    options = {"timeout-ms": int(PATIENCE * 1000), "x-epoch-ms": 10}
    vm.qmp("speculation-replicate", {"uri": uri, **options})
    wait_for(lambda: replication(vm)["state"] == "protected", "the first sync")
    for _ in range(3):
        await_turn(vm)
    vm.kill()
    standby.qmp("speculation-takeover")
    standby.agent.wait_ready()
    await_turn(standby)
    standby.agent.run("touch /tmp/stop")
    assert wait_for(lambda: standby.agent.run("cat /tmp/result"), "the result").strip() == "good"
    assert standby.agent.run("cat /sys/class/tpm/tpm0/pcr-sha256/0") == firmware
    assert standby.agent.run(unseal(0)).strip() == KEY
    assert_kernel_is_healthy(standby)
