# SPDX-License-Identifier: GPL-2.0-or-later
"""A domain's disks as QEMU's arguments, for a QEMU that libvirt does not start."""

import json
import struct
from pathlib import Path

from specvm.domains import offline
from specvm.errors import Error
from specvm.virt.document import Element, attribute, child

Node = dict[str, object]
Server = dict[str, str]

_PORTS = {"nbd": "10809", "iscsi": "3260", "rbd": "0"}
_QCOW2_HEADER = struct.Struct(">4xI64xQ")  # the version and the incompatible features
_QCOW2_DATA_FILE = 4


class Blockdevs:
    """`arguments` refer to `secrets`. Both are for a BareQemu."""

    def __init__(self) -> None:
        self.arguments: list[str] = []
        self.secrets: dict[str, bytes] = {}

    def add_disk(self, disk: Element) -> None:
        if disk.xpath(".//slices | .//source[@tls='yes']"):
            target = attribute(disk, "target", "dev")
            raise Error(f"only libvirt can open disk {target}, for its TLS or slices")
        node = self._chain(disk, attribute(disk, "driver", "type", "raw"))
        self._add(node | {"discard": attribute(disk, "driver", "discard", "ignore")})

    def add_file(self, path: Path, format: str) -> None:
        self._add(_format_node(format, _path_node(path)))

    def _add(self, node: Node) -> None:
        # Recovery knows that names like libvirt's say nothing about which disk is which.
        name = f"libvirt-{len(self.arguments)}-format"
        self.arguments += ["-blockdev", json.dumps(node | {"node-name": name})]

    def _chain(self, layer: Element, format: str) -> Node:
        node = _format_node(format, self._source_node(layer))
        for path in ("encryption/secret", "source/encryption/secret"):
            if (secret := layer.find(path)) is not None:
                key = {"key-secret": self._add_secret(secret)}
                if format == "qcow2":
                    node["encrypt"] = {"format": "luks", **key}
                else:
                    node |= {"driver": "luks", **key}
        backing = layer.find("backingStore")
        # Where the XML is silent, libvirt too goes by the image's header.
        if backing is not None and format == "qcow2":
            below = attribute(backing, "format", "type", "raw")
            node["backing"] = self._chain(backing, below) if len(backing) else None
        return node

    def _source_node(self, layer: Element) -> Node:
        if path := offline.source_path(layer):
            return _path_node(path)
        source = layer.find("source")
        protocol = attribute(layer, "source", "protocol")
        if source is None or protocol not in _PORTS:
            raise Error("only libvirt can find one of its disks")
        servers = [_server(host, _PORTS[protocol]) for host in source.iterfind("host")]
        node = _NETWORK_NODES[protocol](source, servers) | {"driver": protocol}
        for auth in (*layer.findall("auth"), *source.findall("auth")):
            key = "key-secret" if protocol == "rbd" else "password-secret"
            node |= {"user": auth.get("username"), key: self._add_secret(child(auth, "secret"))}
        return {key: value for key, value in node.items() if value not in ("", [])}

    def _add_secret(self, reference: Element) -> str:
        if (value := offline.stored_secret(reference)) is None:
            name = reference.get("uuid") or reference.get("usage")
            raise Error(f"only libvirt has the secret {name}")
        id = f"key{len(self.secrets)}"
        self.secrets[id] = value
        return id


def _format_node(format: str, source: Node) -> Node:
    if format == "qcow2" and ("filename" not in source or _has_data_file(str(source["filename"]))):
        raise Error("a qcow2 image may name a data file, which only libvirt's sandbox should open")
    return {"driver": format, "file": source}


def _has_data_file(image: str) -> bool:
    with Path(image).open("rb") as file:
        header = file.read(_QCOW2_HEADER.size).ljust(_QCOW2_HEADER.size, b"\0")
    version, features = _QCOW2_HEADER.unpack(header)
    return bool(version >= 3 and features & _QCOW2_DATA_FILE)


def _path_node(path: Path) -> Node:
    return {"driver": "host_device" if path.is_block_device() else "file", "filename": str(path)}


def _server(host: Element, default_port: str) -> Server:
    if host.get("transport") == "unix":
        return {"path": host.get("socket", "")}
    return {"host": host.get("name", ""), "port": host.get("port", default_port)}


def _nbd_node(source: Element, servers: list[Server]) -> Node:
    kind = "unix" if "path" in servers[0] else "inet"
    return {"server": servers[0] | {"type": kind}, "export": source.get("name", "")}


def _rbd_node(source: Element, servers: list[Server]) -> Node:
    pool, _, rest = source.get("name", "").partition("/")
    namespace, _, image = rest.rpartition("/")
    return {
        "pool": pool,
        "namespace": namespace,
        "image": image,
        "snapshot": attribute(source, "snapshot", "name"),
        "conf": attribute(source, "config", "file"),
        "server": servers,
    }


def _iscsi_node(source: Element, servers: list[Server]) -> Node:
    target, _, lun = source.get("name", "").partition("/")
    host, port = servers[0]["host"], servers[0]["port"]
    return {
        "transport": "tcp",
        "portal": f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
        "target": target,
        "lun": int(lun or 0),
        "initiator-name": attribute(source, "initiator/iqn", "name"),
    }


_NETWORK_NODES = {"nbd": _nbd_node, "rbd": _rbd_node, "iscsi": _iscsi_node}
