# SPDX-License-Identifier: GPL-2.0-or-later
"""Fixtures that start guests, end them, and show their logs when a test fails."""

import os
from contextlib import ExitStack

import pytest

from lab.guests.kernel import DEFAULT_SERIES, NEWEST
from lab.hosts.cluster import cluster
from lab.hosts.libvirt_guest import define_guest
from lab.hosts.libvirt_host import libvirt_host
from lab.machines.vm import boot, logs, start
from lab.network.lan import network
from lab.storage import powercut
from lab.storage.disk_rig import Drive, Rig

pytest.register_assert_rewrite("tests.support", "tests.system.kvm.under_kvm")

from tests.support.guests.asking import asking_guest  # noqa: E402
from tests.support.guests.replicated import Replicated, replicated_guest, replicated_machine  # noqa: E402
from tests.support.guests.talker import talker_guest  # noqa: E402
from tests.support.guests.tracked import tracked_guest  # noqa: E402
from tests.support.supervision import Drill  # noqa: E402

# No test may reach this machine's own libvirt, or start a session's daemon.
os.environ["LIBVIRT_DEFAULT_URI"] = "qemu+unix:///system?socket=/nonexistent/libvirt-sock"

_GUEST_FIXTURES = {"launch", "launch_cluster", "_kept_guest", "make_rig"}

_VMS = pytest.StashKey[list]()
_CLUSTERS = pytest.StashKey[list]()
_HOSTS = pytest.StashKey[list]()
_FAILED = pytest.StashKey[bool]()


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
        item.stash[_FAILED] = True
        for vm in item.stash.get(_VMS, []):
            report.sections.append((f"QEMU, exit status {vm.process.poll()}", logs(vm.folder)))
        for pair in item.stash.get(_CLUSTERS, []):
            report.sections.append(("The cluster's QEMUs", pair.logs()))
        for host in item.stash.get(_HOSTS, []):
            report.sections.append((f"libvirt on {host.name}", host.logs()))
    return report


@pytest.fixture
def launch(request):
    """launch(machine) boots a VM for this test alone; with booted=False it does not wait."""
    with ExitStack() as stack:

        def launch(machine, *, booted=True, **options):
            vm = stack.enter_context((boot if booted else start)(machine, **options))
            request.node.stash.setdefault(_VMS, []).append(vm)
            return vm

        yield launch


@pytest.fixture
def launch_cluster(request):
    """launch_cluster(machine) boots a primary on a network of its own, for this test alone."""
    with ExitStack() as stack:

        def launch_cluster(machine, **options):
            pair = stack.enter_context(cluster(machine, **options))
            request.node.stash.setdefault(_CLUSTERS, []).append(pair)
            return pair

        yield launch_cluster


class _KeptGuest:
    """The guest that a worker keeps running between tests. Booting costs more than most."""

    def __init__(self):
        self._stack = ExitStack()
        self._key = self.guest = None

    def get(self, *key):
        if key != self._key:
            self.discard()
            factory, *arguments = key
            self.guest = self._stack.enter_context(factory(*arguments))
            self._key = key
        return self.guest

    def discard(self):
        self._key = self.guest = None
        self._stack.close()


@pytest.fixture(scope="session")
def _kept_guest():
    kept = _KeptGuest()
    yield kept
    kept.discard()


@pytest.fixture
def reuse(request, _kept_guest):
    """reuse(factory, *arguments) enters that context manager, unless the last test did.

    It yields an object with a `vm`. A test must leave that as usable as it found it;
    after a failure the next test gets a new one.
    """

    def reuse(factory, *arguments):
        guest = _kept_guest.get(factory, *arguments)
        request.node.stash.setdefault(_VMS, []).append(guest.vm)
        guest.vm.events()
        return guest

    yield reuse
    if request.node.stash.get(_FAILED, False):
        _kept_guest.discard()
    elif _kept_guest.guest and (left := _kept_guest.guest.vm.status().open):
        _kept_guest.discard()
        pytest.fail(f"the test left speculations open: {left}")


@pytest.fixture
def talker(reuse):
    return reuse(talker_guest)


@pytest.fixture(
    scope="module", params=[DEFAULT_SERIES, pytest.param(NEWEST, marks=pytest.mark.long)]
)
def tracker_series(request):
    return request.param


@pytest.fixture
def tracked(reuse, tracker_series):
    """The shared guest of the tracker's tests, without the last test's actors."""
    guest = reuse(tracked_guest, tracker_series)
    guest.start_afresh()
    return guest


@pytest.fixture
def guest(request, reuse):
    """The shared guest of the replication tests, unprotected."""
    guest = reuse(replicated_guest)
    request.node.stash.setdefault(_CLUSTERS, []).append(guest.pair)
    guest.be_alone()
    return guest


@pytest.fixture
def drill(guest):
    """The shared guest, with an arbiter and supervisors at hand."""
    with Drill(guest) as drill:
        yield drill
        drill.stop_ticking()


@pytest.fixture
def own_drill(launch_cluster, tmp_path):
    """The same with a guest that need not survive."""
    with Drill(Replicated(launch_cluster(replicated_machine(tmp_path)))) as drill:
        yield drill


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


@pytest.fixture
def asking(reuse):
    """The shared guest of the tests of predictions. Its controllers end with the test."""
    guest = reuse(asking_guest)
    with guest.controllers:
        yield guest
    guest.wait_counts(controller=False, open=0)
