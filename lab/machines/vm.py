# SPDX-License-Identifier: GPL-2.0-or-later
"""Starts a machine in QEMU, and always ends it.

with boot(Machine(devices=[Nic("net", forward=[7000])])) as vm:
    vm.agent.call("serve", 7000)
    client = vm.connect(7000)
    with vm.speculate() as attempt:
        vm.agent.run("rm -r /bin")
        attempt.fail()
"""

import functools
import os
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import specvm
from lab.guests.agent import Agent
from lab.host import PATIENCE, REPOSITORY, LabError, wait_for
from lab.machines import sanitizers
from lab.machines.devices import Wiring, escape
from lab.machines.machine import Machine
from lab.network.lines import Lines
from specvm.qemu.monitor import SocketMonitor

_LOG_TAIL = 4000


def qemu_binary() -> Path:
    binary = Path(os.environ.get("SPECVM_QEMU") or REPOSITORY / "build/bin/specvm-qemu")
    if not binary.exists():
        raise LabError(f"{binary} does not exist. Run 'make', or set SPECVM_QEMU.")
    return binary


class StartError(LabError):
    """QEMU exited instead of starting. `output` is what it printed."""

    def __init__(self, status: int, output: str) -> None:
        super().__init__(f"QEMU exited with {status}: {output}")
        self.status = status
        self.output = output


class LabVM(specvm.VM):
    """A VM of our own: the library's interface, and every other way in and out."""

    def __init__(self, process: "subprocess.Popen[bytes]", wiring: Wiring) -> None:
        super().__init__(SocketMonitor(str(wiring.folder / "qmp.sock"), PATIENCE))
        self.process = process
        self.folder = wiring.folder
        self.spare_qmp = wiring.folder / "spare-qmp.sock"  # for a second controller
        self._wiring = wiring
        self._clients: list[Lines] = []
        # Commands run only once QEMU has made all its sockets and devices.
        self.qmp("query-status")
        for id, path in wiring.sockets.items():
            wiring.channels[id] = Lines.unix(path)

    @functools.cached_property
    def agent(self) -> Agent:
        return Agent(self.channel("agent"))

    def close(self) -> None:
        for client in self._clients:
            client.close()
        super().close()

    def wait_booted(self, timeout: float = PATIENCE) -> None:
        """Wait for the agent, then set up the guest's devices. Once for each boot."""
        self.agent.wait_ready(timeout)
        if self._wiring.setup:
            self.agent.run("\n".join(["set -e", *self._wiring.setup]))

    def channel(self, id: str) -> Lines:
        """Our end of a Serial or a Nic."""
        return self._wiring.channels[id]

    def host_port(self, guest_port: int) -> int:
        """The port on 127.0.0.1 that a Nic forwards to this one."""
        rule = rf"HOST_FORWARD\]\s+\d+\s+127\.0\.0\.1\s+(\d+)\s+\S+\s+{guest_port}\s"
        if found := re.search(rule, self.hmp("info usernet")):
            return int(found[1])
        raise LabError(f"no Nic forwards port {guest_port}")

    def connect(self, guest_port: int) -> Lines:
        self._clients.append(Lines.tcp(self.host_port(guest_port)))
        return self._clients[-1]

    def hmp(self, command: str) -> str:
        return str(self.qmp("human-monitor-command", {"command-line": command}))

    def events(self) -> list[specvm.Event]:
        """The unread events that QEMU has sent so far."""
        self.qmp("query-status")
        return list(iter(lambda: self.next_event(0), None))

    def wait_event(self, name: str, timeout: float = PATIENCE) -> specvm.Event:
        """The next event of that name. Others before it are skipped."""
        deadline = time.monotonic() + timeout
        while event := self.next_event(max(deadline - time.monotonic(), 0)):
            if event.name == name:
                return event
        raise TimeoutError(f"no {name} event in {timeout:g} s")

    def console(self) -> str:
        return _log(self.folder, "console")

    def qemu_output(self) -> str:
        return _log(self.folder, "qemu")

    def quit(self) -> None:
        """Shut QEMU down cleanly, which drains the journal."""
        with suppress(specvm.MonitorError):
            self.qmp("quit")
        if status := self.process.wait(PATIENCE):
            raise LabError(f"QEMU exited with {status}: {self.qemu_output()}")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


@contextmanager
def start(
    machine: Machine, *, qemu: Path | None = None, pass_fds: Sequence[int] = ()
) -> Iterator[LabVM]:
    """Run QEMU for the length of the block, without waiting for its guest.

    QEMU is killed at the end, unless `quit` came first, and also if the calling thread
    dies. An exception that leaves the block gains the logs as a note.
    """
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="specvm-")))
        wiring = machine.wire(folder)
        stack.callback(wiring.close)
        process = _spawn(qemu or qemu_binary(), wiring, pass_fds)
        stack.callback(process.wait)
        stack.callback(process.kill)
        try:
            yield stack.enter_context(closing(_attach(process, wiring)))
        except Exception as error:
            error.add_note(logs(folder))
            raise
        sanitizers.check_logs([folder / "qemu.log"])


@contextmanager
def boot(
    machine: Machine, *, qemu: Path | None = None, pass_fds: Sequence[int] = ()
) -> Iterator[LabVM]:
    """As `start`, but enters the block once the guest is ready."""
    with start(machine, qemu=qemu, pass_fds=pass_fds) as vm:
        vm.wait_booted()
        yield vm


def uses_vhost(vm: LabVM, nic: str = "net") -> bool:
    path = f"/machine/peripheral/{nic}-nic/virtio-backend"
    return bool(vm.qmp("x-query-virtio-status", {"path": path})["vhost-started"])


def held_items(vm: specvm.VM, name: str) -> int:
    """What the gate holds for the channel of that name."""
    return sum(channel.held_items for channel in vm.status().channels if channel.name == name)


def logs(folder: Path) -> str:
    """What helps to understand a failure of the VM in `folder`."""
    names = ("command", "qemu", "console")
    return "\n".join(f"--- {name} ---\n{_log(folder, name)[-_LOG_TAIL:]}" for name in names)


def _log(folder: Path, name: str) -> str:
    path = folder / f"{name}.log"
    return path.read_text(errors="replace") if path.exists() else ""


def _spawn(qemu: Path, wiring: Wiring, pass_fds: Sequence[int]) -> "subprocess.Popen[bytes]":
    command = [str(qemu), *wiring.args]
    for name in ("spare-qmp.sock", "qmp.sock"):
        command += ["-qmp", f"unix:{escape(wiring.folder / name)},server=on,wait=off"]
    (wiring.folder / "command.log").write_text(shlex.join(command))
    with (wiring.folder / "qemu.log").open("w") as log, ExitStack() as passed:
        for fd in wiring.passed:
            passed.callback(os.close, fd)
        return subprocess.Popen(
            [*wiring.launcher, "setpriv", "--pdeathsig", "KILL", *command],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[*pass_fds, *wiring.passed],
            env=os.environ | wiring.environment,
        )


def _attach(process: "subprocess.Popen[bytes]", wiring: Wiring) -> LabVM:
    def attempt() -> LabVM | None:
        if process.poll() is not None:
            raise StartError(process.returncode, _log(wiring.folder, "qemu"))
        if (wiring.folder / "qmp.sock").exists():
            with suppress(specvm.MonitorError):
                return LabVM(process, wiring)
        return None

    return wait_for(attempt, "QEMU's monitor")
