# SPDX-License-Identifier: GPL-2.0-or-later
"""The Python package, against real QEMUs."""

import socket
import threading
import time
from contextlib import suppress

import pytest

import specvm
from lab.hosts.cluster import frozen
from lab.machines.devices import Args
from lab.machines.machine import Machine
from tests.support.observe import open_ids

pytestmark = pytest.mark.quick


@pytest.fixture
def stopped(launch):
    return launch(Machine(devices=[Args(["-S"])]), booted=False)


def outcomes(vm):
    return [(event.name.removeprefix("SPECULATION_"), event.data["id"]) for event in vm.events()]


def test_block_commits_at_its_end(stopped):
    with specvm.connect(stopped.spare_qmp) as vm, vm.speculate(deadline=90) as attempt:
        (speculation,) = vm.status().open
        assert speculation.id == attempt.id
        assert speculation.age + speculation.time_left == pytest.approx(90, abs=1)
    assert outcomes(stopped) == [("COMMITTED", attempt.id)]


@pytest.mark.parametrize("exception", [ValueError, KeyboardInterrupt])
def test_block_that_raises_fails(stopped, exception):
    with pytest.raises(exception), stopped.speculate() as attempt:
        raise exception
    assert outcomes(stopped) == [("FAILED", attempt.id)]


def test_block_may_decide_by_itself(stopped):
    with stopped.speculate() as first:
        first.fail()
    with pytest.raises(ZeroDivisionError), stopped.speculate() as second:
        second.commit()
        _ = 1 / 0
    assert outcomes(stopped) == [("FAILED", first.id), ("COMMITTED", second.id)]


def test_inner_block_may_fail_the_outer(stopped):
    with stopped.speculate() as outer, stopped.speculate():
        outer.fail()
    assert outcomes(stopped) == [("FAILED", outer.id)]


def test_block_that_outlives_its_deadline_does_not_pass_for_committed(stopped):
    with pytest.raises(specvm.CommandError), stopped.speculate(deadline=0.001):
        stopped.wait_event("SPECULATION_FAILED")


def test_blocks_own_exception_wins_over_a_refused_failure(stopped):
    with pytest.raises(ZeroDivisionError) as raised, stopped.speculate(deadline=0.001):
        stopped.wait_event("SPECULATION_FAILED")
        _ = 1 / 0
    assert "Could not fail speculation 1" in raised.value.__notes__[0]


@pytest.mark.parametrize("deadline", [0, -1, 1e9, float("nan"), float("inf")])
def test_impossible_deadline_is_a_value_error(stopped, deadline):
    with pytest.raises(ValueError, match="from 1 ms to 7 days"):
        stopped.begin(deadline=deadline)


def test_speculation_outlives_its_connection(stopped):
    with specvm.connect(stopped.spare_qmp) as vm:
        id = vm.begin().id
    with pytest.raises(specvm.MonitorError, match="closed"):
        vm.status()
    assert open_ids(stopped) == [id]
    stopped.commit(id)


def test_events_come_in_order_and_waiting_for_one_times_out(stopped):
    with specvm.connect(stopped.spare_qmp) as vm:
        assert vm.next_event(0.05) is None
        stopped.begin().commit()
        stopped.begin(deadline=0.1)
        first, second = vm.next_event(), vm.next_event()
    assert (first.name, first.data) == ("SPECULATION_COMMITTED", {"id": 1})
    assert (second.name, second.data["reason"]) == ("SPECULATION_FAILED", "deadline")
    assert first.time < second.time <= time.time()


def test_long_messages_and_endless_timeouts_work(stopped):
    with specvm.connect(stopped.spare_qmp, timeout=float("inf")) as vm:
        assert "speculation-begin" in {each["name"] for each in vm.qmp("query-qmp-schema")}
        with pytest.raises(specvm.CommandError, match="not found"):
            vm.qmp("qom-get", {"path": "é" * 100_000, "property": "type"})
        vm.begin(deadline=0.05)
        assert vm.next_event(float("inf")).name == "SPECULATION_FAILED"


def test_death_of_qemu_is_an_error_and_no_hang(stopped):
    threading.Timer(0.1, stopped.process.kill).start()
    for call in (stopped.next_event, stopped.begin, stopped.next_event):
        with pytest.raises(specvm.MonitorError, match="closed the connection"):
            call()


def test_late_reply_is_not_taken_for_the_next_commands(stopped):
    with specvm.connect(stopped.spare_qmp) as vm:
        with frozen(stopped), pytest.MonkeyPatch.context() as patch:
            patch.setattr(vm._monitor, "_timeout", 0.05)
            with pytest.raises(specvm.MonitorError, match="no reply to speculation-begin"):
                vm.begin()
        assert open_ids(vm) == [1]


def test_socket_that_has_a_client_already_is_explained(stopped):
    # The later ones find the socket's queue full too.
    for _ in range(4):
        started = time.monotonic()
        with pytest.raises(specvm.MonitorError, match="one client at a time"):
            specvm.connect(stopped.folder / "qmp.sock", timeout=0.2)
        assert time.monotonic() - started >= 0.2


@pytest.mark.parametrize(
    "greeting",
    [
        b"login:\n",
        b"login: ",
        b"{}\n",
        b'{"event": "up"}\n',
        b'{"QMP": {"capabilities": 1}}\n',
        b'{"QMP": {"capabilities": []}}\n{"error": "what?"}\n',
        b'{"a":' * 10_000 + b"\n",
    ],
    ids=["line", "prompt", "object", "event", "greeting", "error", "deep"],
)
def test_socket_that_is_no_monitor_is_explained(tmp_path, greeting):
    def greet():
        with server.accept()[0] as connection, suppress(ConnectionError):
            connection.sendall(greeting)
            while connection.recv(4096):
                pass

    with socket.create_server(str(tmp_path / "other"), family=socket.AF_UNIX) as server:
        threading.Thread(target=greet).start()
        with pytest.raises(specvm.MonitorError, match="does not speak QMP"):
            specvm.connect(tmp_path / "other", timeout=5)
