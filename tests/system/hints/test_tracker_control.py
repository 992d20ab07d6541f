# SPDX-License-Identifier: GPL-2.0-or-later
"""specvm-guest, and what holds when the tracker is missing, stopped, full or started late."""

import json
import mmap
import signal
import socket

import pytest

from lab.guests.driver import HintDevice
from lab.guests.tracker import Tracker
from lab.host import LabError, wait_for
from lab.machines.machine import Machine
from lab.programs.actor import call, step
from tests.support.channels.stage import (
    Stage,
    block_signal,
    map_page,
    read,
    store,
    take_signal,
    write,
)
from tests.support.guests.tracked import assert_answers, assert_is_held, restart, tracked_guest
from tests.support.observe import assert_kernel_is_healthy
from tests.support.sampling import sampled


@pytest.fixture
def guest(start_guest, tracker_series):
    return start_guest(tracked_guest, tracker_series)


def check_bystander(guest, a, c, *, is_held):
    with guest.slow_disk():
        a.perform(*guest.flush())
        c.perform()
        if is_held:
            assert_is_held(c)
        else:
            assert c.reply() is not None
    c.last_reply()


def complaint(vm, arguments):
    with pytest.raises(LabError) as failure:
        vm.agent.run(f"specvm-guest {arguments}", timeout=300)
    assert "\n" not in str(failure.value)
    return str(failure.value)


def ask_why(guest, steps, *questions):
    """Runs the steps of some actors on a slow disk, and asks before it commits."""
    asker = guest.vm.agent
    script = "".join(f"specvm-guest why {each} >/tmp/why{i};" for i, each in enumerate(questions))
    asker.run("rm -f /tmp/go /tmp/done; mkfifo /tmp/go /tmp/done")
    asker.run(f"(read x </tmp/go; {script} echo >/tmp/done) >/dev/null 2>&1 &")
    messenger = guest.fork()
    go, done = messenger.do(call("open", "/tmp/go", 1), call("open", "/tmp/done", 2))
    with guest.slow_disk():
        for actor, *its_steps in steps:
            actor.perform(*its_steps)
        messenger.perform(write(go), read(done))
    return [asker.run(f"cat /tmp/why{i}") for i in range(len(questions))]


def test_why_tells_how_a_process_came_to_wait(guest):
    stage = Stage(guest)
    reader, writer = stage.parent.pair("pipe")
    stage.parent.do(block_signal(signal.SIGUSR1))
    (a, b), (d, c) = stage.children(), stage.children()
    a.do(call("prctl", 15, 'data"base\n'))
    steps = [
        (a, *guest.flush(), write(writer)),
        (b, read(reader), call("kill", d.pid, signal.SIGUSR1)),
        (d, take_signal(signal.SIGUSR1)),
    ]
    text, as_json, bystander = ask_why(guest, steps, d.pid, f"--json {d.pid}", c.pid)

    first, *story = text.splitlines()
    assert first.startswith(f"{d.pid} waits for disk mark ")
    assert story[0] == f"  {a.pid} (data?base?) flushed"
    assert story[1].startswith(f"  {b.pid} (actor) used the pipe or FIFO with inode ")
    assert story[2:] == [f"  {b.pid} (actor) sent signal 10"]
    (wait,) = json.loads(as_json)["waits"]
    assert wait["source"] == "disk"
    assert wait["mark"] > wait["committed"]
    assert [each["way"] for each in wait["steps"]] == ["flush", "pipe", "signal"]
    assert bystander == f"{c.pid} waits for nothing."
    assert guest.command(f"why {d.pid}")["waits"] == []


def test_why_names_shared_memory_and_what_holds_everyone(guest):
    a = guest.fork()
    a.do(map_page(-1, flags=mmap.MAP_SHARED | mmap.MAP_ANONYMOUS))
    b, c = a.fork(), guest.fork()
    (shared,) = ask_why(guest, [(a, *guest.flush())], b.pid)
    assert shared.splitlines()[-1] == f"  {b.pid} shares memory with it, or did"

    (everyone,) = ask_why(guest, [(a, *guest.flush(), call("sethostname", "a", 1))], c.pid)
    assert "as the whole VM does" in everyone
    assert f"{a.pid} (actor) made a system call whose outcome is not tracked" in everyone


@pytest.mark.parametrize(
    ("arguments", "expected"),
    sampled(
        [
            ("", "exit status 2 in the guest: specvm-guest: a verb is missing"),
            ("wy 1", "unknown verb 'wy'"),
            ("why", "usage: specvm-guest why PID"),
            ("why nginx", "PID must be a number from 1 to 4194304, not 'nginx'"),
            ("why 99999999999999999999", "PID must be a number"),
            (
                "why 4000000",
                "exit status 1 in the guest: specvm-guest: there is no process 4000000",
            ),
            ("stop --json", "usage: specvm-guest stop"),
            ("start --max-tasks 0", "--max-tasks must be a number"),
        ],
        every=5,
    ),
)
def test_a_wrong_command_line_gets_one_line(guest, arguments, expected):
    assert expected in complaint(guest.vm, arguments)
    assert guest.command("status")["tracker"] == "on"


@pytest.mark.thorough
def test_the_vm_waits_as_one_while_the_tracker_is_stopped_or_full(guest):
    agent = guest.vm.agent
    a, c = guest.fork(), guest.fork()
    agent.run("specvm-guest start")
    check_bystander(guest, a, c, is_held=False)

    agent.run("specvm-guest stop; specvm-guest stop")
    assert "The tracker is off" in agent.run(f"specvm-guest why {c.pid}")
    check_bystander(guest, a, c, is_held=True)

    room = int(agent.run("ls -d /proc/[0-9]*/task/* | wc -l")) + 40
    restart(guest, f"--max-tasks {room}")
    c.do()
    check_bystander(guest, a, c, is_held=False)
    agent.run(f'for i in $(seq {room}); do sleep 1000 & kids="$kids $!"; done; kill $kids; wait')
    status = guest.command("status")
    assert status["tracker"] == "fallback"
    assert "more tasks than the tracker has room for" in status["reason"]
    check_bystander(guest, a, c, is_held=True)

    # What was set up before a start is found, a blocked reader included.
    stage = Stage(guest)
    reader, writer = stage.parent.pair("socketpair", socket.AF_UNIX, socket.SOCK_STREAM, 0)
    fd = stage.file()
    (a, blocked), mapper = stage.children(), stage.parent.fork()
    thread = a.fork("thread")
    (written,), (watched,) = a.do(map_page(fd)), mapper.do(map_page(fd))
    heard = blocked.begin(read(reader))
    restart(guest)
    for actor in (a, c, mapper, thread):
        actor.do()
    with guest.slow_disk():
        a.start(*guest.flush(), store(written), write(writer))
        blocked.wait_flag(heard)
        mapper.perform(step("peek", watched))
        thread.perform()
        assert_answers(c)
        for actor in (blocked, mapper, thread):
            assert_is_held(actor)
    assert_kernel_is_healthy(guest.vm)


@pytest.mark.parametrize(
    ("table", "within", "beyond", "reason"),
    [
        pytest.param("threads", 32_600, 300, "more tasks", marks=pytest.mark.long),
        pytest.param("processes", 16_000, 400, "more tasks", marks=pytest.mark.long),
        pytest.param("files", 131_000, 100, "more files", marks=pytest.mark.long),
        ("levels", 32, 33, "shared memory"),
    ],
)
@pytest.mark.thorough
def test_the_vm_waits_as_one_once_a_table_is_full(table, within, beyond, reason):
    with tracked_guest(memory_mib=1536 if table == "threads" else 1024) as guest:
        a, c = guest.fork(), guest.fork()
        guest.vm.agent.run("mount -o remount,nr_inodes=0 /tmp")
        guest.vm.agent.run("sysctl kernel.threads-max=60000 kernel.pid_max=60000")
        guest.vm.agent.run(f"crowd {table} {within}", 900)
        assert guest.command("status")["tracker"] == "on"
        check_bystander(guest, a, c, is_held=False)

        guest.vm.agent.run(f"crowd {table} {beyond}")
        assert reason in guest.command("status")["reason"]
        check_bystander(guest, a, c, is_held=True)
        assert_kernel_is_healthy(guest.vm)


def test_processes_come_and_go_without_filling_the_tracker(guest):
    def records():
        status = guest.command("status")
        return max(status["tasks"], status["address-spaces"])

    before = records()
    guest.vm.agent.run("for i in $(seq 30); do (:); /bin/true; done")
    stage = Stage(guest)
    fd = stage.file()
    for _ in range(20):
        stage.parent.fork().do(map_page(fd))
    assert records() > before + 10
    stage.one("unlink", f"{stage.folder}/file")
    guest.start_afresh()
    wait_for(lambda: records() <= before + 2, "their records to go")
    assert guest.command("status")["tracker"] == "on"
    check_bystander(guest, guest.fork(), guest.fork(), is_held=False)


@pytest.mark.thorough
def test_start_names_what_the_guest_lacks(launch):
    vm = launch(Machine(memory_mib=256, devices=[HintDevice(), Tracker(start=False)]))
    assert "Add 'bpf' to lsm=" in complaint(vm, "start")
    assert "The tracker is off" in vm.agent.run("specvm-guest status")
    vm.agent.run("rmmod specvm")
    for verb in ("start", "status", "why 1"):
        assert "Give the VM '-device specvm-pci'" in complaint(vm, verb)
