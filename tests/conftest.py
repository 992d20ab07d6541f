# SPDX-License-Identifier: GPL-2.0-or-later
"""Fixtures that start guests, end them, and show their logs when a test fails."""

import os
import signal
from contextlib import ExitStack

import pytest

from lab.hosts.cluster import cluster, restored_cluster
from lab.hosts.libvirt_guest import define_guest
from lab.hosts.libvirt_host import libvirt_host
from lab.machines.booted import restore
from lab.machines.vm import boot, logs, start
from lab.network.lan import network
from lab.storage import powercut
from lab.storage.disk_rig import Drive, Rig

pytest.register_assert_rewrite("tests.support", "tests.system.kvm.under_kvm")
pytest_plugins = ["tests.support.alone"]

# No test may reach this machine's own libvirt, or start a session's daemon.
os.environ["LIBVIRT_DEFAULT_URI"] = "qemu+unix:///system?socket=/nonexistent/libvirt-sock"

# Under & or nohup these are ignored, and the commands that tests interrupt would inherit that.
for _number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
    if signal.getsignal(_number) == signal.SIG_IGN:
        signal.signal(_number, lambda *_: None)

_GUEST_FIXTURES = {"launch", "launch_cluster", "start_guest", "make_rig"}

_VMS = pytest.StashKey[list]()
_CLUSTERS = pytest.StashKey[list]()
_HOSTS = pytest.StashKey[list]()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if any(item.callspec.id in mark.args for mark in item.iter_markers("thorough_cases")):
            item.add_marker("thorough")
        if "libvirt_network" in item.fixturenames:
            item.add_marker("root")
        if _GUEST_FIXTURES.intersection(item.fixturenames) or item.get_closest_marker("root"):
            item.add_marker("guest")
    # These take longest, and would keep one worker busy after the other has finished.
    items.sort(key=lambda item: not item.get_closest_marker("own_host"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        for vm in item.stash.get(_VMS, []):
            report.sections.append((f"QEMU, exit status {vm.process.poll()}", logs(vm.folder)))
        for pair in item.stash.get(_CLUSTERS, []):
            report.sections.append(("The cluster's QEMUs", pair.logs()))
        for host in item.stash.get(_HOSTS, []):
            report.sections.append((f"libvirt on {host.name}", host.logs()))
    return report


@pytest.fixture
def guest(request, start_guest):
    """A fresh guest, of the kind that the nearest mark `fresh(guest=KIND, **options)` names."""
    options = dict(request.node.get_closest_marker("fresh").kwargs)
    return start_guest(options.pop("guest"), **options)


@pytest.fixture
def start_guest(request):
    """start_guest(kind, *arguments) enters that context manager until the test ends."""
    with ExitStack() as stack:

        def start_guest(kind, *arguments, **options):
            guest = stack.enter_context(kind(*arguments, **options))
            if hasattr(guest, "pair"):
                request.node.stash.setdefault(_CLUSTERS, []).append(guest.pair)
            else:
                request.node.stash.setdefault(_VMS, []).append(guest.vm)
            guest.vm.events()
            return guest

        yield start_guest


@pytest.fixture
def launch(request):
    """launch(machine) is a VM whose guest is ready, from a saved state unless `cold`.

    With booted=False it only starts QEMU.
    """
    with ExitStack() as stack:

        def launch(machine, *, booted=True, cold=False, **options):
            how = start if not booted else boot if cold or options else restore
            vm = stack.enter_context(how(machine, **options))
            request.node.stash.setdefault(_VMS, []).append(vm)
            return vm

        yield launch


@pytest.fixture
def launch_cluster(request):
    """launch_cluster(machine) is the same for a primary, on a network of its own."""
    with ExitStack() as stack:

        def launch_cluster(machine, *, booted=True, cold=False):
            restored = booted and not cold
            pair = stack.enter_context(
                restored_cluster(machine) if restored else cluster(machine, booted=booted)
            )
            request.node.stash.setdefault(_CLUSTERS, []).append(pair)
            return pair

        yield launch_cluster


@pytest.fixture
def storage(tmp_path):
    """Storage that forgets unsynced writes when its power is cut."""
    with powercut.mount(tmp_path / "storage") as storage:
        yield storage


@pytest.fixture
def make_rig(storage, tmp_path):
    """make_rig(*drives) creates images on that storage: by default a raw and a qcow2 one."""

    def make_rig(*drives, folder="vm"):
        return Rig(storage, storage.path / folder, tmp_path, *(drives or (Drive(), Drive("qcow2"))))

    return make_rig


@pytest.fixture
def rig(make_rig):
    return make_rig()


@pytest.fixture
def qcow2_rig(make_rig):
    """For counting on the journal's syncs: a raw image's lease and witnesses add some."""
    return make_rig(Drive("qcow2"), Drive("qcow2"))


@pytest.fixture(scope="session")
def libvirt_network():
    with network() as net:
        yield net


@pytest.fixture(scope="session")
def kept_libvirt(libvirt_network):
    with libvirt_host(libvirt_network.servers[0]) as host:
        yield host


@pytest.fixture
def libvirt(request, kept_libvirt):
    """The worker's libvirt host. A test removes the domains that it defines there."""
    request.node.stash.setdefault(_HOSTS, []).append(kept_libvirt)
    return kept_libvirt


@pytest.fixture
def define(libvirt):
    """define(name) puts the small guest on that host, for the system's QEMU."""
    with ExitStack() as stack:

        def define(name="web1", **options):
            guest = define_guest(libvirt, name, **options)
            stack.callback(guest.remove)
            return guest

        yield define
