# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm run`: from an image to a VM that is ready for a command."""

import os
import shlex
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from specvm.cloud import login, machine, process
from specvm.cloud.boot import await_agent
from specvm.cloud.folder import Folder, Record, link, write
from specvm.cloud.image import Image, examine
from specvm.cloud.overlay import empty_overlay, overlay_size
from specvm.cloud.seed import seed
from specvm.cloud.settings import Forward, Settings, check_name, default_name
from specvm.errors import Error
from specvm.units import format_size

Listener = Callable[[str], object]

_SSH = Forward("tcp", 0, 22)


@dataclass(frozen=True)
class CloudVM:
    """`domain` is for `connect` and `stop`. `ssh` has the words of a command that logs in."""

    name: str
    domain: str
    folder: Path
    console: Path
    ssh: tuple[str, ...]


def _whole_mib(size: int) -> int:
    return size + -size % (1 << 20)


def run(
    image: str | os.PathLike[str],
    *,
    name: str | None = None,
    memory: int | None = None,
    cpus: int | None = None,
    disk_size: int | None = None,
    forward: Iterable[str] | None = None,
    uefi: bool | None = None,
    offline: bool | None = None,
    tcg: bool = False,
    timeout: float = 900,
    on_note: Listener = lambda _: None,
    on_console: Listener = lambda _: None,
) -> CloudVM:
    """Boot a cloud image, or find its VM again, and return once its agent runs.

    A setting that is None stays as the VM has it. Sizes are in bytes, and `forward` has texts
    such as "8080:80". `on_console` gets the console's last line a few times a second.
    If this fails, a VM that it has started is stopped, and one that it has created is gone.
    """
    if isinstance(forward, str):
        raise TypeError('forward is a list of texts, such as ["8080:80"]')
    given: dict[str, Any] = {
        "memory": memory,
        "cpus": cpus,
        "disk_size": disk_size and _whole_mib(disk_size),
        "forward": None if forward is None else tuple(map(Forward.parse, forward)),
        "uefi": uefi,
        "offline": offline,
    }
    changes = {key: value for key, value in given.items() if value is not None}
    Settings(**changes)  # refuses bad values before anything is made
    name = default_name(image) if name is None else check_name(name)
    base = examine(image)
    folder = Folder.named(name)

    with ExitStack() as on_failure:
        with folder.locked():
            folder.link_sockets()
            is_running = process.find(folder) is not None
            is_new = not is_running and not folder.disk.exists()
            old = _new_record(base) if is_new else _same_image(folder, base)
            record = replace(old, settings=_changed(folder, old.settings, changes, base, is_new))
            if is_running and record.settings != old.settings:
                raise Error(
                    f"{name}: the VM runs with other settings. Leave them out, or first run "
                    f"specvm stop {shlex.quote(folder.domain)}"
                )
            if not is_running:
                on_failure.callback(_abandon, folder, is_new)
                if is_new:
                    folder.clear()
                _start(folder, record, base, _uses_kvm(tcg, on_note))
                on_note(f"{'created' if is_new else 'started'} {name} in '{folder.path}'")
            link(folder.image, base.path)
            folder.save(record)
        await_agent(folder, timeout, on_console)
        on_failure.pop_all()
    ssh = ("ssh", "-F", str(folder.ssh_config), name)
    return CloudVM(name, folder.domain, folder.path, folder.console, ssh)


def _uses_kvm(tcg: bool, on_note: Listener) -> bool:
    if not tcg and (reason := machine.why_not_kvm()):
        on_note(f"using TCG, which is slow: {reason}")
        return False
    return not tcg


def _new_record(image: Image) -> Record:
    settings = Settings(disk_size=max(Settings.disk_size, _whole_mib(image.size)))
    return Record(str(uuid.uuid4()), image.stamp, image.digest(), settings)


def _same_image(folder: Folder, image: Image) -> Record:
    """On any other content, the overlay would be a corrupt disk."""
    record = folder.load()
    if image.stamp != record.stamp and image.digest() != record.digest:
        raise Error(
            f"{folder.name}: this VM was made from another image, or '{image.path}' has changed. "
            "Give the original, or another --name, or first run "
            f"specvm stop {shlex.quote(folder.domain)} --remove"
        )
    return replace(record, stamp=image.stamp)


def _changed(
    folder: Folder, old: Settings, changes: Mapping[str, Any], image: Image, is_new: bool
) -> Settings:
    settings = replace(old, **changes)
    if settings.disk_size < (least := image.size if is_new else old.disk_size):
        raise Error(
            f"{folder.name}: a disk cannot shrink. Give a size of {format_size(least)} or more."
        )
    return settings


def _start(folder: Folder, record: Record, image: Image, kvm: bool) -> None:
    settings = record.settings
    for each in settings.forward:
        machine.check_free(each)
    ssh = machine.check_free(_SSH)
    words = machine.command_line(folder, record, image.format, ssh, kvm)
    if settings.uefi:
        machine.copy_uefi(folder)
    write(folder.seed, seed(record.id, folder.name, login.prepare(folder, ssh.host)))
    link(folder.image, image.path)
    if not folder.disk.exists():
        folder.save(record)
        write(folder.disk, empty_overlay(folder.image.name, image.format, settings.disk_size))
    process.start(folder, words)
    # Only now, since QEMU recovers a journal only onto a disk of the old size.
    if overlay_size(folder.disk) < settings.disk_size:
        with process.connect(folder) as monitor:
            monitor.execute(
                "block_resize", {"node-name": machine.DISK_NODE, "size": settings.disk_size}
            )


def _abandon(folder: Folder, is_new: bool) -> None:
    """cloud-init would not repeat the steps of a first boot that was cut short."""
    # `stop` may have removed the folder.
    with suppress(FileNotFoundError), folder.locked():
        if pid := process.find(folder):
            process.end(pid)
        if is_new:
            folder.clear()
