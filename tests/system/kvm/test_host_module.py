# SPDX-License-Identifier: GPL-2.0-or-later
"""kvm-module/ by itself, in a guest whose kernel checks its use of memory."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from lab.guests.initramfs import initramfs
from lab.guests.kbuild import checkpatch_warnings, sparse_warnings
from lab.guests.kernel import DEFAULT_SERIES, NEWEST, available_series, kernel
from lab.host import LabError, wait_for
from lab.hosts.host_module import IN_GUEST, SOURCE, host_module, selftest
from lab.hosts.nested import Setting, nested_host
from lab.machines.booted import restore
from lab.machines.devices import Args
from lab.machines.machine import Machine
from lab.machines.vm import LabVM

pytestmark = [pytest.mark.own_host, pytest.mark.timeout(3600)]

DEBUGGING = "slub_debug=FZP page_poison=1 page_table_check=on panic_on_warn=1 oops=panic"
SLOW_DISK = Args(
    [
        *("-blockdev", "null-co,node-name=slow,read-only=on,read-zeroes=on,latency-ns=100000000"),
        *("-device", "virtio-blk-pci,drive=slow"),
    ],
    modules=["virtio_blk"],
)
CGROUP = "/sys/fs/cgroup/vm"
LIMIT = "/sys/module/specvm_cow/parameters/max_saved_mb"
MIB = 1 << 20


@dataclass
class Host:
    vm: LabVM

    def run(self, script):
        return self.vm.agent.run(script, timeout=3000)

    def charged(self):
        return int(self.run(f"cat {CGROUP}/memory.current"))

    @contextmanager
    def holding(self, mib, checkpoints):
        """A process in the cgroup has a region, and a whole copy for each checkpoint."""
        self.run(f"""
            (echo 0 >{CGROUP}/cgroup.procs; exec /selftest hold {mib * 256} {checkpoints}) \
                >/tmp/held 2>&1 &
            while test -e /proc/$! && ! test -s /tmp/held; do sleep 0.1; done
        """)
        yield self.run("cat /tmp/held; rm /tmp/held")
        self.run(f"echo 1 >{CGROUP}/cgroup.kill; echo max >{CGROUP}/memory.max")
        wait_for(lambda: self.charged() < MIB, "the memory to be freed")


@contextmanager
def module_host(series, source=SOURCE):
    machine = Machine(
        kernel_series=series,
        cpus=2,
        memory_mib=256,
        devices=[SLOW_DISK],
        files={IN_GUEST: host_module(kernel(series), source), "selftest": selftest()},
        kernel_args=DEBUGGING,
    )
    with restore(machine) as vm:
        vm.agent.run(f"""
            set -e
            insmod {IN_GUEST}
            mount -t cgroup2 cgroup /sys/fs/cgroup
            echo +memory >/sys/fs/cgroup/cgroup.subtree_control
            mkdir {CGROUP}
        """)
        yield Host(vm)


KERNELS = [
    pytest.param(each, marks=() if each == DEFAULT_SERIES else pytest.mark.long)
    for each in (*available_series(), NEWEST)
]


@pytest.fixture(scope="module", params=KERNELS)
def series(request):
    return request.param


@pytest.fixture
def host(start_guest, series):
    return start_guest(module_host, series)


@pytest.mark.parametrize("series", KERNELS[:-1], scope="module")
def test_module_is_clean_under_sparse_and_checkpatch(series):
    assert sparse_warnings(kernel(series), SOURCE) == []
    assert checkpatch_warnings(SOURCE) == []


@pytest.mark.parametrize(
    ("seed", "steps"), [(1, 3000), (2, 3000), pytest.param(3, 100_000, marks=pytest.mark.long)]
)
def test_random_operations_agree_with_the_model(host, seed, steps):
    assert host.run(f"/selftest model {seed} {steps}") == "model: ok"


@pytest.mark.parametrize("rounds", [200, pytest.param(5000, marks=pytest.mark.long)])
def test_view_stays_the_same_while_threads_write(host, rounds):
    assert host.run(f"/selftest races {rounds}") == "races: ok"


def test_dma_is_captured_even_into_a_page_pinned_before_the_checkpoint(host):
    assert host.run("/selftest dma /dev/vda") == "dma: ok"


def test_bad_calls_get_their_errors(host):
    assert host.run("/selftest errors") == "errors: ok"


def test_pages_and_copies_are_charged_to_the_cgroup_until_the_process_is_killed(host):
    with host.holding(8, 2) as report:
        assert report == "holding"
        assert 24 * MIB <= host.charged() < 27 * MIB


def test_running_out_of_memory_ends_only_the_process_and_leaks_nothing(host):
    host.run(f"echo 16M >{CGROUP}/memory.max")
    with host.holding(8, 2) as report:
        assert report == ""
        assert "oom_kill 0" not in host.run(f"cat {CGROUP}/memory.events")
    assert host.run("/selftest errors") == "errors: ok"


def test_call_that_finds_no_memory_fails_instead_of_killing(host):
    host.run(f"echo 768K >{CGROUP}/memory.max")
    # The region's tables alone need more.
    with host.holding(190, 0) as report:
        assert "SPECVM_COW_CREATE" in report
        assert "Cannot allocate memory" in report


def test_allocations_that_fail_at_any_point_lose_and_leak_nothing(host):
    assert host.run(f"/selftest shortage {CGROUP}") == "shortage: ok"
    wait_for(lambda: host.charged() < MIB, "the memory to be freed")


def test_checkpoints_are_refused_at_the_limit_of_copies(host):
    host.run(f"echo 6 >{LIMIT}")
    with host.holding(4, 3) as report:
        assert "checkpoint 3: No space left on device" in report
    # The count of copies has gone down again.
    with host.holding(4, 2) as report:
        assert report == "holding"
    # Or a verified VM could never close the epoch that holds the copies.
    host.run(f"echo 2 >{LIMIT}")
    with host.holding(4, 2) as report:
        assert report == "holding"


def test_module_cannot_be_unloaded_in_use(host):
    with host.holding(1, 1), pytest.raises(LabError, match="unload"):
        host.run("rmmod specvm_cow")
    host.run(f"rmmod specvm_cow && ! test -e /dev/specvm-cow && insmod {IN_GUEST}")


@pytest.mark.parametrize(
    ("old", "new", "command"),
    [
        ("\twp_shared_mapping_range(", "\tif (0) wp_shared_mapping_range(", "model 1 3000"),
        ("!page_is_pinned(", "1 || page_is_pinned(", "dma /dev/vda"),
    ],
    ids=["no-protection", "pins-ignored"],
)
@pytest.mark.long
def test_selftest_catches_a_broken_module(tmp_path, old, new, command):
    source = shutil.copytree(SOURCE, tmp_path / "source")
    code = (source / "mapping.c").read_text()
    assert old in code
    (source / "mapping.c").write_text(code.replace(old, new))
    with module_host(DEFAULT_SERIES, source) as host, pytest.raises(LabError, match="is false"):
        host.run(f"/selftest {command}")


@pytest.mark.long
@pytest.mark.own_host
@pytest.mark.timeout(3600)
def test_qemu_refuses_a_speculation_at_the_limit_of_copies():
    initramfs()  # the nested host cannot download
    with nested_host(1536) as nested:
        setting = Setting(backend="module")
        assert "1 passed" in nested.pytest(
            "tests/system/kvm/under_kvm_module.py", setting=setting, timeout=3000
        )
