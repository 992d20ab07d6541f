# SPDX-License-Identifier: GPL-2.0-or-later
"""A server is wrecked inside a speculation, and its clients never learn of it."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import specvm
from demo.stage import Stage
from lab.guests import debian
from lab.host import wait_for
from lab.machines.devices import Nic
from lab.machines.machine import Machine
from lab.machines.vm import LabVM
from lab.network import clients
from lab.network.lines import Lines
from specvm.units import format_duration, format_size

DOOMED = "/etc /usr/bin /usr/sbin /var/lib"
CREATE_SHOP = """
    createdb -U postgres shop
    psql -U postgres shop -c 'CREATE TABLE orders AS
        SELECT id, id % 100 AS price FROM generate_series(1, 10000) AS id'
"""
ORDERS = "SELECT count(*) || ' orders worth ' || sum(price) FROM orders;"
ORDERS_BEFORE, ORDERS_AFTER = "10000 orders worth 495000", "10000 orders worth 990000"
BACKEND = "SELECT 'server process ' || pg_backend_pid();"
SHELL = 'echo "shell process $$"'
FILES = "find /etc /usr/bin /usr/sbin -type f | sort | xargs cat | cksum"


@dataclass(frozen=True)
class Client:
    """A program on the host, whose conversation the audience sees."""

    stage: Stage
    name: str
    lines: Lines

    def send(self, request: str) -> None:
        self.stage.say(f"{self.name}> {request}")
        self.lines.send(request)

    def receive(self) -> str:
        answer = self.lines.receive()
        if answer is None:
            raise TimeoutError(f"{self.name} got no answer")
        self.stage.say(f"{self.name}: {answer}")
        return answer

    def ask(self, request: str) -> str:
        self.send(request)
        return self.receive()


def play(stage: Stage) -> None:
    stage.title("Wreck a server, and take it back")
    with ExitStack() as stack:
        vm = start_server(stage, stack)
        stage.step("Two clients connect from outside, and stay connected to the end.")
        psql = Client(stage, "psql", stack.enter_context(clients.psql(vm, "shop")))
        ssh = Client(stage, "ssh", stack.enter_context(clients.ssh(vm)))
        sessions = psql.ask(BACKEND), ssh.ask(SHELL)
        stage.check(psql.ask(ORDERS) == ORDERS_BEFORE, "the database answers")

        wreck_and_fail(stage, vm, psql, ssh)
        change_and_commit(stage, vm, psql)

        stage.step("Neither client had to reconnect.")
        same = (psql.ask(BACKEND), ssh.ask(SHELL)) == sessions
        stage.check(same, "both still talk to the processes that they began with")


def start_server(stage: Stage, stack: ExitStack) -> LabVM:
    stage.step("Boot an unmodified Debian with sshd and PostgreSQL.")
    with stage.progress("getting the disk image (a few minutes, the first time only)"):
        disk = debian.root_disk(stage.folder)
    network = Nic("net", forward=[debian.SSH_PORT, debian.POSTGRES_PORT])
    machine = Machine(memory_mib=1024, devices=[disk, network])
    with stage.progress(f"booting under {machine.accelerator.upper()}"):
        vm = stack.enter_context(debian.boot_debian(machine))
    with stage.progress("filling the database 'shop'"):
        vm.agent.run(f"set -e; {CREATE_SHOP}")
    stage.say(vm.agent.run('. /etc/os-release; echo "$PRETTY_NAME, Linux $(uname -r)"'))
    return vm


def wreck_and_fail(stage: Stage, vm: LabVM, psql: Client, ssh: Client) -> None:
    files = ssh.ask(FILES)

    stage.step("Begin a speculation. The VM runs on, but what it says is held.")
    attempt = begin(stage, vm)

    stage.step("Over the one allowed channel, drop the database and delete the system.")
    control(stage, vm, "dropdb -U postgres --force shop")
    left = control(stage, vm, f"rm -rf {DOOMED}; sync; ! ls -d {DOOMED}")
    stage.check(left.count("No such file") == len(DOOMED.split()), "inside, it is all gone")

    stage.step("The clients ask again. The wreck answers them, but only into the gate.")
    with showing_held(stage, vm):
        psql.send(ORDERS)
        ssh.send("cat /etc/hostname")
    silent = psql.lines.is_silent(1) and ssh.lines.is_silent(1)
    stage.check(silent, "neither client has heard a thing")

    stage.step("Fail the speculation. RAM, devices and disk go back; the questions are replayed.")
    started = time.perf_counter()
    attempt.fail()
    report(stage, "fail", time.perf_counter() - started, vm.status().rollback)
    stage.check(psql.receive() == ORDERS_BEFORE, "every order is there")
    stage.check(ssh.receive() == "debian", "/etc is there")
    ssh.send("echo 3 >/proc/sys/vm/drop_caches")
    stage.check(ssh.ask(FILES) == files, "read again from the disk, the files are the same")


def change_and_commit(stage: Stage, vm: LabVM, psql: Client) -> None:
    stage.step("Begin again, and this time make a change that is wanted.")
    attempt = begin(stage, vm)
    control(stage, vm, "psql -U postgres shop -c 'UPDATE orders SET price = price * 2'")
    with showing_held(stage, vm):
        psql.send(ORDERS)
    stage.check(psql.lines.is_silent(1), "the client has not seen the change")

    stage.step("Commit. The held answer leaves once the change is safe on disk.")
    started = time.perf_counter()
    attempt.commit()
    answer = psql.receive()
    stage.say(f"from commit to answer: {format_duration(time.perf_counter() - started)}")
    stage.check(answer == ORDERS_AFTER, "the client sees the change")


def begin(stage: Stage, vm: LabVM) -> specvm.Speculation:
    started = time.perf_counter()
    attempt = vm.begin()
    report(stage, "begin", time.perf_counter() - started, vm.status().pause)
    return attempt


def report(stage: Stage, command: str, seconds: float, timing: specvm.Timing) -> None:
    stage.say(
        f"{command} took {format_duration(seconds)}; the VM stood still for "
        f"{format_duration(timing.last)}, and {timing.last_pages:,} pages were copied"
    )


def control(stage: Stage, vm: LabVM, command: str) -> str:
    with stage.progress(f"control> {command}"):
        output = vm.agent.run(command)
    stage.say("\n".join(f"control: {line}" for line in output.splitlines()))
    return output


@contextmanager
def showing_held(stage: Stage, vm: LabVM) -> Iterator[None]:
    """After the block, waits for the guest to send something more."""

    def nic() -> specvm.Channel:
        return next(each for each in vm.status().channels if each.kind == "net")

    before = nic().held_items
    yield
    wait_for(lambda: nic().held_items > before, "the guest to answer")
    # The first packet may only acknowledge the question.
    time.sleep(0.5)
    held = nic()
    stage.say(f"held at the gate: {held.held_items} packet(s), {format_size(held.held_bytes)}")
