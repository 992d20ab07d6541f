# SPDX-License-Identifier: GPL-2.0-or-later
"""Booted guests, saved once and resumed in a fraction of a boot's time."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from lab.cache import cached
from lab.host import LabError, run, wait_for
from lab.machines.devices import Args
from lab.machines.machine import Machine
from lab.machines.vm import LabVM, qemu_binary, start


@functools.cache
def _qemu_version() -> str:
    return run(qemu_binary(), "--version")


def inputs(machine: Machine) -> list[str]:
    """What a saved state of this machine depends on, for the cache."""
    wiring = machine.wire(Path())
    return [_qemu_version(), *wiring.args, *wiring.setup]


def migrate(vm: LabVM, uri: str) -> None:
    """Send the guest away, and wait until it has left."""
    vm.qmp("migrate-set-parameters", {"max-bandwidth": 1 << 40})
    vm.qmp("migrate", {"uri": uri})
    _await_migration(vm)


def save(vm: LabVM, state: Path) -> None:
    migrate(vm, f"file:{state}")


def booted(
    name: str, depends_on: Iterable[str], boot: Callable[[Path], AbstractContextManager[LabVM]]
) -> Path:
    """The saved state of the guest that `boot` brings up in a scratch folder, from the cache."""

    def build(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch, boot(Path(scratch)) as vm:
            save(vm, folder / "state")

    return cached(name, depends_on, build) / "state"


def incoming(machine: Machine) -> Machine:
    """The machine, waiting for migrate-incoming instead of booting."""
    return dataclasses.replace(machine, devices=[*machine.devices, Args(["-incoming", "defer"])])


@contextmanager
def resume(machine: Machine, state: Path) -> Iterator[LabVM]:
    """Run a saved guest. Only the backends of its devices may differ from then."""
    with start(incoming(machine)) as vm:
        load(vm, state)
        yield vm


def load(vm: LabVM, state: Path) -> None:
    """Run a saved guest in a VM that was started `incoming`."""
    vm.qmp("migrate-incoming", {"uri": f"file:{state}", "exit-on-error": False})
    _await_migration(vm)
    wait_for(lambda: vm.qmp("query-status")["running"], "the guest to resume")


def _await_migration(vm: LabVM) -> None:
    def ended() -> bool:
        info = vm.qmp("query-migrate")
        if info.get("status") == "failed":
            raise LabError(f"the migration failed: {info.get('error-desc')}")
        return bool(info.get("status") == "completed")

    wait_for(ended, "the migration to end")
