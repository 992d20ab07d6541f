# SPDX-License-Identifier: GPL-2.0-or-later
"""A restore point's disks, as a qcow2 image or over NBD.

A QEMU without a machine does that, with the caller's rights. So the VM's own NBD server stays
free for its backups, and the VM's user need not be able to write the result.
"""

import base64
import os
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from specvm.errors import CommandError, Error
from specvm.history.points import check_name
from specvm.history.process import Process
from specvm.locations import TPM_DEVICE
from specvm.qemu import jobs
from specvm.qemu.bare import BARE
from specvm.qemu.monitor import Monitor

_FLASH = "system.flash"


@dataclass(frozen=True)
class _Disk:
    node: str
    size: int
    is_encrypted: bool


def _names(vm: Monitor) -> dict[str, str]:
    """What people call each writable disk, by its device."""

    def name(disk: Mapping[str, Any]) -> str:
        _, _, place, *rest = str(disk["device"]).split("/")
        if place == "peripheral":
            return rest[0]
        return place if place.startswith(_FLASH) else str(disk.get("drive", disk["node"]))

    disks = vm.execute("query-speculation-start", None)["disks"]
    return {disk["device"]: name(disk) for disk in disks if disk["device"] != TPM_DEVICE}


@contextmanager
def _opened(vm: Monitor, point: str) -> Iterator[tuple[Monitor, dict[str, _Disk]]]:
    names = _names(vm)
    if not names:
        raise Error(f"{vm.name}: the VM has no writable disk to export.")
    process = Process("specvm-export-", helper=True)
    try:
        process.start(BARE)
        ours, theirs = socket.socketpair()
        with ours, theirs, closing(process.connect()) as reader:
            jobs.share(vm, "export", [ours], name=check_name(point))
            found = reader.execute("speculation-open-point", {"fd": jobs.hand_over(reader, theirs)})
            disks = {d["device"]: _Disk(d["node"], d["size"], d["encrypted"]) for d in found}
            yield reader, {names[each]: disks[each] for each in disks if each != TPM_DEVICE}
    except CommandError as error:
        raise CommandError(str(error).replace(process.name, vm.name)) from None
    finally:
        process.end()


def _choose(vm: Monitor, disks: Mapping[str, _Disk], name: str | None) -> _Disk:
    usual = [each for each in disks if not each.startswith(_FLASH)]
    if name is None and len(usual) == 1:
        name = usual[0]
    if name is None or name not in disks:
        problem = "it has several disks" if name is None else f"it has no disk '{name}'"
        raise Error(f"{vm.name}: {problem}. Name one of {', '.join(disks)}.")
    return disks[name]


def _run_job(reader: Monitor, command: str, arguments: Mapping[str, object]) -> str | None:
    """Returns its error."""
    reader.execute(command, {"job-id": "job", **arguments})
    while (job := reader.execute("query-jobs", None)[0])["status"] != "concluded":
        reader.next_event(None)
    reader.execute("job-dismiss", {"id": "job"})
    return str(job["error"]) if "error" in job else None


def _write(reader: Monitor, disk: _Disk, path: Path, passphrase: bytes | None) -> str | None:
    secret: dict[str, object] = {}
    if passphrase is not None:
        data = {"data": base64.b64encode(passphrase).decode(), "format": "base64"}
        reader.execute("object-add", {"qom-type": "secret", "id": "key", **data})
        secret = {"encrypt": {"format": "luks", "key-secret": "key"}}
    reader.execute("blockdev-add", {"node-name": "file", "driver": "file", "filename": str(path)})
    image = {"driver": "qcow2", "file": "file", **secret}
    if error := _run_job(reader, "blockdev-create", {"options": {"size": disk.size, **image}}):
        return error
    reader.execute("blockdev-add", {"node-name": "image", **image})
    copy = {"device": disk.node, "target": "image", "sync": "top", "auto-dismiss": False}
    if error := _run_job(reader, "blockdev-backup", copy):
        return error
    for node in ("image", "file"):
        reader.execute("blockdev-del", {"node-name": node})
    return None


def export(
    vm: Monitor,
    point: str,
    path: Path,
    name: str | None,
    passphrase: bytes | None,
    plain_text: bool,
) -> None:
    """The file appears whole, or not at all."""
    if path.exists() or path.is_symlink():
        raise Error(f"{vm.name}: '{path}' exists. Remove it, or name another file.")
    with _opened(vm, point) as (reader, disks):
        disk = _choose(vm, disks, name)
        if disk.is_encrypted and passphrase is None and not plain_text:
            raise Error(
                f"{vm.name}: that disk is encrypted. Give the copy a --passphrase-file, or ask "
                "for --plain-text."
            )
        try:
            descriptor, draft = tempfile.mkstemp(prefix=".specvm-", dir=path.absolute().parent)
        except OSError as error:
            raise Error(f"{vm.name}: cannot write '{path}': {error.strerror}.") from None
        try:
            if error_text := _write(reader, disk, Path(draft), passphrase):
                raise Error(
                    f"{vm.name}: cannot export '{point}' to '{path}': {error_text}. See that "
                    "there is room, that the VM runs and that 'specvm history' has the point."
                )
            os.fsync(descriptor)
            Path(draft).rename(path)
        finally:
            os.close(descriptor)
            Path(draft).unlink(missing_ok=True)


@contextmanager
def serve(vm: Monitor, point: str, path: Path) -> Iterator[dict[str, str]]:
    """Read-only, on a Unix socket for this user alone. Gives a URI for each disk."""
    if path.exists() or path.is_symlink():
        raise Error(f"{vm.name}: '{path}' exists. Remove it, or name another socket.")
    path = path.absolute()
    with _opened(vm, point) as (reader, disks):
        try:
            address = {"type": "unix", "data": {"path": str(path)}}
            reader.execute("nbd-server-start", {"addr": address})
            for name, disk in disks.items():
                names = {"id": disk.node, "node-name": disk.node, "name": name}
                reader.execute("block-export-add", {"type": "nbd", **names})
            yield {name: f"nbd+unix:///{quote(name)}?socket={quote(str(path))}" for name in disks}
        finally:
            path.unlink(missing_ok=True)
