# SPDX-License-Identifier: GPL-2.0-or-later
"""Booted guests, saved once and resumed in a fraction of a boot's time."""

import dataclasses
import functools
import hashlib
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from lab.cache import cached, mark_used, remove_unused
from lab.host import LabError, run, wait_for
from lab.machines.devices import Args
from lab.machines.machine import Machine
from lab.machines.vm import LabVM, qemu_binary, start

_MAPPED_STATE = "mapped-ram"
# A state takes some 80 MB, and each change to a guest's programs outdates many.
_UNUSED_SECONDS = 3 * 24 * 3600


@functools.cache
def _qemu_identity() -> str:
    """Its version, and the layout of its devices' state. A rebuild keeps both as a rule."""
    with tempfile.NamedTemporaryFile("r") as layout:
        options = ("-nodefaults", "-display", "none", "-machine", "q35", "-accel", "tcg")
        run(qemu_binary(), *options, "-dump-vmstate", layout.name)
        devices = json.dumps(json.load(layout), sort_keys=True)
    return run(qemu_binary(), "--version") + hashlib.sha256(devices.encode()).hexdigest()


def inputs(machine: Machine, folder: Path = Path()) -> list[str]:
    """What a saved state of this machine depends on, for the cache. `folder` does not count."""
    wiring = machine.wire(folder, dry_run=True)
    words = [word.replace(f"{folder.absolute()}/", "") for word in (*wiring.args, *wiring.setup)]
    return [_qemu_identity(), *words]


def migrate(vm: LabVM, uri: str) -> None:
    """Send the guest away, and wait until it has left."""
    vm.qmp("migrate-set-parameters", {"max-bandwidth": 1 << 40})
    vm.qmp("migrate", {"uri": uri})
    await_migration(vm)


def save(vm: LabVM, state: Path) -> None:
    migrate(vm, f"file:{state}")


def booted(
    depends_on: Iterable[str],
    boot: Callable[[Path], AbstractContextManager[LabVM]],
    keep: Iterable[str] = (),
) -> Path:
    """The saved state of the guest that `boot` brings up in a scratch folder, from the cache.

    The files of that folder that `keep` names are copied to the state's side.
    """

    def build(folder: Path) -> None:
        remove_unused("state", _UNUSED_SECONDS)
        with tempfile.TemporaryDirectory() as scratch, boot(Path(scratch)) as vm:
            use_mapped_ram(vm, True)
            save(vm, folder / _MAPPED_STATE)
            for name in keep:
                run("cp", "--sparse=always", Path(scratch, name), folder)

    return mark_used(cached("state", depends_on, build)) / _MAPPED_STATE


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
    is_fresh = state.name == _MAPPED_STATE
    rounds = vm.qmp("query-migrate-parameters")["announce-rounds"]
    if is_fresh:
        use_mapped_ram(vm, True)
        # A guest that has just booted does not announce itself.
        vm.qmp("migrate-set-parameters", {"announce-rounds": 0})
    vm.qmp("migrate-incoming", {"uri": f"file:{state}", "exit-on-error": False})
    await_migration(vm)
    wait_for(lambda: vm.qmp("query-status")["running"], "the guest to resume")
    if is_fresh:
        use_mapped_ram(vm, False)
        vm.qmp("migrate-set-parameters", {"announce-rounds": rounds})
        vm.agent.call("echo")
        vm.events()


def use_mapped_ram(vm: LabVM, on: bool) -> None:
    """In this format, loading reads RAM in large pieces and never touches its zero pages."""
    capability = {"capability": "mapped-ram", "state": on}
    vm.qmp("migrate-set-capabilities", {"capabilities": [capability]})


def await_migration(vm: LabVM) -> None:
    def ended() -> bool:
        info = vm.qmp("query-migrate")
        if info.get("status") == "failed":
            raise LabError(f"the migration failed: {info.get('error-desc')}")
        return bool(info.get("status") == "completed")

    wait_for(ended, "the migration to end", longest_pause=0.01)
