# SPDX-License-Identifier: GPL-2.0-or-later
"""A fork's command line: its parent's devices, with none of the parent's backends."""

import json
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from specvm.errors import Error
from specvm.history.process import SOCKET_NAME, SWTPM_SOCKET
from specvm.qemu.options import Pairs, escape, format_option, parse_option

Option = tuple[str, str | None]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_WITHOUT_VALUE = _names("""
    mem-prealloc snapshot usb nographic full-screen win2k-hack no-acpi no-fd-bootchk preconfig S s
    enable-kvm no-reboot no-shutdown daemonize only-migratable nodefaults semihosting
    no-user-config enable-sync-profile perfmap jitdump""")
_PARENTS_OWN = _names("""
    name uuid add-fd mem-prealloc snapshot display full-screen monitor qmp qmp-pretty mon pidfile
    preconfig S s gdb d D dfilter seed loadvm daemonize incoming trace plugin run-with perfmap
    jitdump mem-path""")
_SHORT_DRIVES = {
    **{f"hd{letter}": f"index={index},media=disk" for index, letter in enumerate("abcd")},
    **{f"fd{letter}": f"if=floppy,index={index}" for index, letter in enumerate("ab")},
    "pflash": "if=pflash",
}
_DRIVE_KEYS = _names("id if index bus unit media cache cache.writeback discard werror rerror")
# What the fork's disks, which end with it, and its shared RAM have no use for.
_OBJECT_DROPS = _names("journal xsync ram-backend mem-merge fork isolate")
# A fork maps its parent's pages, so it needs no file, huge pages or preallocation.
_MEMORY_KEYS = _names("id size merge dump host-nodes policy x-use-canonical-path-for-ramblock-id")
_ON_DEMAND = ("secret", "tls-", "authz-", "throttle-group")
_LOCAL_NETWORKS = ("user", "nic", "none", "hubport")


@dataclass(frozen=True)
class Parent:
    """`drives` has the ids of all -drive options in order; `sizes` the writable disks' names."""

    arguments: Sequence[str]
    drives: Sequence[str]
    sizes: Mapping[str, int]


def fork_properties(pairs: Iterable[tuple[str, str]], *, isolate: bool) -> Pairs:
    """Of the speculation object."""
    kept = [pair for pair in pairs if pair[0] not in _OBJECT_DROPS]
    return [*kept, ("fork", "on"), *[("isolate", "on")] * isolate]


def _split(arguments: Sequence[str]) -> Iterator[Option]:
    words = iter(arguments)
    for word in words:
        name = word.lstrip("-")
        if not word.startswith("-"):
            yield "hda", word
        else:
            yield name, None if name in _WITHOUT_VALUE else next(words, "")


def _join(pairs: Iterable[tuple[str, str]]) -> str:
    return format_option("", pairs).removeprefix(",")


class _Rewriter:
    def __init__(self, parent: Parent, folder: Path, network: bool) -> None:
        self._parent = parent
        self._folder = folder
        self._network = network
        self._drives = iter(parent.drives)
        tpms = (value or "" for name, value in _split(parent.arguments) if name == "tpmdev")
        self._swtpms = [dict(parse_option(each, "type")).get("chardev") for each in tpms]
        self._ports = 0
        self.placeholders = 0

    def rewrite(self, name: str, value: str) -> Option | None:
        if name in _SHORT_DRIVES:
            name, value = "drive", f"{_SHORT_DRIVES[name]},file={escape(value)}"
        match name:
            case "readconfig":
                raise Error("-readconfig hides its devices. Give them as options")
            case "cdrom":
                next(self._drives, None)
            case "drive":
                value = self._drive(value)
            case "blockdev":
                value = self._blockdev(value)
            case "chardev":
                value = self._chardev(dict(parse_option(value, "backend")))
            case "serial" | "parallel" | "debugcon" | "qtest":
                value = self._port(name, value)
            case "netdev" | "nic" | "net" if self._network:
                value = self._netdev(parse_option(value, "type"))
            case "object":
                return self._object(value)
            case "vnc":
                value = f"unix:{self._path('vnc.sock')}"
            case "spice":
                value = f"unix=on,addr={self._path('spice.sock')},disable-ticketing=on"
            case "audiodev" | "audio":
                pairs = parse_option(value, "driver")
                value = format_option("none", (p for p in pairs if p[0] in ("id", "model")))
        return name, value

    def _path(self, name: str) -> str:
        return escape(self._folder / name)

    def _drive(self, value: str) -> str:
        pairs, by_order = parse_option(value, "file"), next(self._drives, "")
        size = self._parent.sizes.get(dict(pairs).get("id", by_order))
        if size is None:
            return value
        self.placeholders += 1
        kept = _join(p for p in pairs if p[0] in _DRIVE_KEYS or p[0].startswith("throttling."))
        blank = f"driver=raw,file.driver=null-co,file.size={size},file.read-zeroes=on"
        return f"{blank},{kept}".rstrip(",")

    def _blockdev(self, value: str) -> str:
        node = dict(parse_option(value, "driver")).get("node-name", "")
        if node not in self._parent.sizes:
            return value
        self.placeholders += 1
        file = {"driver": "null-co", "size": self._parent.sizes[node], "read-zeroes": True}
        return json.dumps({"driver": "raw", "node-name": node, "discard": "unmap", "file": file})

    def _chardev(self, old: Mapping[str, str]) -> str:
        id = old.get("id", "")
        name = f"{id}-chardev.sock" if f"{id}.sock" == SOCKET_NAME else f"{id}.sock"
        if id in self._swtpms:
            backend = f"socket,path={self._path(SWTPM_SOCKET)}"
        elif old.get("backend") == "file":
            backend = f"file,path={self._path(f'{id}.log')}"
        else:
            backend = f"socket,path={self._path(name)},server=on,wait=off"
        return f"{backend},id={escape(id)},mux={escape(old.get('mux', 'off'))}"

    def _port(self, name: str, value: str) -> str:
        self._ports += 1
        if value in ("none", "null") or value.startswith("chardev:"):
            return value
        if value.startswith("file:"):
            return f"file:{self._folder / f'{name}{self._ports}.log'}"
        return f"unix:{self._path(f'{name}{self._ports}.sock')},server=on,wait=off"

    def _netdev(self, pairs: Pairs) -> str:
        if dict(pairs).get("type", "user") not in _LOCAL_NETWORKS:
            raise Error(
                "on its parent's network, a fork would have the parent's addresses. "
                "Only a VM with '-netdev user' can give its forks a network"
            )
        kept = [pair for pair in pairs if not pair[0].startswith(("hostfwd", "type"))]
        return format_option(dict(pairs).get("type", "user"), kept)

    def _object(self, value: str) -> Option | None:
        pairs = parse_option(value, "qom-type")
        kind = dict(pairs).get("qom-type", "")
        rest = [pair for pair in pairs if pair[0] != "qom-type"]
        if kind == "speculation":
            return "object", format_option(kind, fork_properties(rest, isolate=not self._network))
        if kind.startswith("memory-backend-"):
            kept = (pair for pair in rest if pair[0] in _MEMORY_KEYS)
            return "object", format_option("memory-backend-ram", kept)
        return None if kind.startswith(("filter-", "input-", "colo-")) else ("object", value)


def _optional_name(option: Option) -> str | None:
    """The name of what the option defines, if that is of no use unless another one names it."""
    name, value = option
    pairs = dict(parse_option(value or "", "qom-type")) if name != "append" else {}
    if name == "blockdev":
        return pairs.get("node-name")
    is_on_demand = name == "object" and pairs.get("qom-type", "").startswith(_ON_DEMAND)
    return pairs.get("id") if is_on_demand or name == "chardev" else None


def _mentions(option: Option) -> set[str]:
    name, value = option
    pairs = parse_option(value or "", "") if name != "append" else []
    return {each.removeprefix("chardev:") for key, each in pairs if key not in ("id", "node-name")}


def _without_unused(options: Sequence[Option]) -> list[Option]:
    """Such as the monitors' chardevs, and the files and keys of the parent's disks."""
    names = [_optional_name(option) for option in options]
    used = {index for index, name in enumerate(names) if name is None}
    added = used
    while added:
        mentioned = set().union(*(_mentions(options[index]) for index in added))
        added = {index for index, name in enumerate(names) if name in mentioned} - used
        used = used | added
    return [options[index] for index in sorted(used)]


def fork_arguments(parent: Parent, disks: int, folder: Path, *, network: bool) -> list[str]:
    """With its sockets and logs in `folder`, but without a monitor."""
    rewriter = _Rewriter(parent, folder, network)
    options = [
        (name, None) if value is None else rewriter.rewrite(name, value)
        for name, value in _split(parent.arguments)
        if name not in _PARENTS_OWN
    ]
    if rewriter.placeholders != disks:
        raise Error("its disks are no longer those of its command line. Start it again with them")
    words = ["-S", "-display", "none", "-name", escape(folder.name), "-uuid", str(uuid.uuid4())]
    for name, value in _without_unused([each for each in options if each]):
        words += [f"-{name}"] if value is None else [f"-{name}", value]
    return words
