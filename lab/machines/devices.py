# SPDX-License-Identifier: GPL-2.0-or-later
"""The parts of a machine. Each knows its QEMU arguments and its drivers in the guest."""

import json
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from lab.guests.kernel import DEFAULT_SERIES
from lab.host import run
from lab.network.lines import Frames, Lines
from lab.network.tap import open_tap

GUEST_ADDRESS = "10.0.2.15"


@dataclass
class Wiring:
    """What the devices of one VM add up to. `folder` is for its sockets and logs."""

    folder: Path
    args: list[str] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)
    setup: list[str] = field(default_factory=list)  # shell commands for the booted guest
    sockets: dict[str, Path] = field(default_factory=dict)  # where QEMU listens, by id
    channels: dict[str, Lines] = field(default_factory=dict)  # our ends, by id
    passed: list[int] = field(default_factory=list)  # QEMU's ends, as descriptors
    environment: dict[str, str] = field(default_factory=dict)  # added to QEMU's
    launcher: Sequence[str] = ()  # a command that becomes QEMU
    nics: int = 0
    files: dict[str, Path] = field(default_factory=dict)  # for the small guest
    kernel_series: str = DEFAULT_SERIES
    dry_run: bool = False  # only to describe the machine, so nothing is opened

    def close(self) -> None:
        for channel in self.channels.values():
            channel.close()

    def add(self, option: str, properties: Mapping[str, object]) -> None:
        """Add an option in its JSON form, where text needs no escaping."""
        self.args += [option, json.dumps(properties)]

    def add_socket_chardev(self, id: str, options: str = "") -> None:
        self.sockets[id] = self.folder / f"{id}.sock"
        path = escape(self.sockets[id])
        self.args += ["-chardev", f"socket,id={id},path={path},server=on,wait=off{options}"]


class Device(Protocol):
    def plug(self, wiring: Wiring) -> None: ...


def escape(value: object) -> str:
    """Text as the value of a key=value option."""
    return str(value).replace(",", ",,")


@dataclass(frozen=True)
class Args:
    """Any other QEMU arguments, and the modules that the guest needs for them."""

    args: Sequence[str]
    modules: Sequence[str] = ()

    def plug(self, wiring: Wiring) -> None:
        wiring.args += self.args
        wiring.modules += self.modules


@dataclass(frozen=True)
class Serial:
    """A character device, whose other end is `vm.channel(id)`.

    UARTs are /dev/ttyS1 and up. Virtio port `number`, from 2, is /dev/port`number`.
    A virtio console takes such a number too, and is /dev/hvc0.
    """

    id: str
    kind: Literal["uart", "virtio", "console"] = "uart"
    number: int = 2

    def plug(self, wiring: Wiring) -> None:
        wiring.add_socket_chardev(self.id)
        if self.kind == "uart":
            wiring.add("-device", {"driver": "isa-serial", "chardev": self.id})
            return
        port = {"chardev": self.id, "id": f"{self.id}-port", "nr": self.number}
        if self.kind == "console":
            wiring.add("-device", {"driver": "virtconsole", **port})
            return
        wiring.add("-device", {"driver": "virtserialport", **port})
        wiring.setup.append(f"ln -s /dev/vport*p{self.number} /dev/port{self.number}")


@dataclass(frozen=True)
class Nic:
    """A NIC, called `id` in the guest too.

    With `forward`, it is on a closed user network, and `vm.connect(port)` reaches those
    TCP ports of the guest. Otherwise its frames go to `vm.channel(id)`: through a
    socket, or through a tap with `tap_queues`. `netdev` adds options to the backend.
    """

    id: str
    model: str = "virtio-net-pci"
    forward: Sequence[int] = ()
    tap_queues: int = 0
    netdev: str = ""
    properties: Mapping[str, object] = field(default_factory=dict)

    def plug(self, wiring: Wiring) -> None:
        wiring.nics += 1
        mac = f"52:54:00:00:00:{wiring.nics:02x}"
        backend = repr(self) if wiring.dry_run else self._backend(wiring)
        wiring.args += ["-netdev", f"{backend},id={self.id},{self.netdev}"]
        nic = {"id": f"{self.id}-nic", "netdev": self.id, "mac": mac, "romfile": ""}
        queues = {"mq": True, "vectors": 2 * self.tap_queues + 2} if self.tap_queues > 1 else {}
        wiring.add("-device", {"driver": self.model, **nic, **queues, **self.properties})
        driver = "8139cp" if self.model == "rtl8139" else self.model
        wiring.modules.append("virtio_net" if self.model.startswith("virtio") else driver)
        wiring.setup.append(f"nameif {self.id} {mac}; ip link set dev {self.id} up")
        if self.forward:
            wiring.setup.append(f"ip address add {GUEST_ADDRESS}/24 dev {self.id}")

    def _backend(self, wiring: Wiring) -> str:
        if self.forward:
            rules = "".join(f",hostfwd=tcp:127.0.0.1:0-:{port}" for port in self.forward)
            return f"user,restrict=on,ipv6=off{rules}"
        if self.tap_queues:
            ours, queues = open_tap(self.tap_queues)
            wiring.passed += queues
            backend = f"tap,fds={':'.join(map(str, queues))}"
        else:
            ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
            wiring.passed.append(theirs.detach())
            backend = f"dgram,local.type=fd,local.str={wiring.passed[-1]}"
        wiring.channels[self.id] = Frames(ours)
        return backend


@dataclass(frozen=True)
class Disk:
    """A disk: /dev/vda and up on "virtio", /dev/nvme0n1 on "nvme", else /dev/sda and up.

    Its top node is `id`. `source` is an image file, or the options of a protocol node such as
    NBD's. `node` adds options to the top node, and `properties` to the device.
    """

    id: str
    source: Path | Mapping[str, object]
    format: str = "raw"
    bus: Literal["virtio", "scsi", "ahci", "ide", "nvme"] = "virtio"
    iothread: bool = False
    node: Mapping[str, object] = field(default_factory=dict)
    properties: Mapping[str, object] = field(default_factory=dict)

    def plug(self, wiring: Wiring) -> None:
        file = self.source
        if isinstance(file, Path):
            file = {"driver": "file", "filename": str(file)}
        node = {"node-name": self.id, "discard": "unmap", "file": file, **self.node}
        wiring.add("-blockdev", {"driver": self.format, **node})

        thread = {}
        if self.iothread:
            thread = {"iothread": f"{self.id}-thread"}
            wiring.add("-object", {"qom-type": "iothread", "id": thread["iothread"]})
        controller = {"id": f"{self.id}-controller", **thread}
        on_controller = {"bus": f"{controller['id']}.0"}
        match self.bus:
            case "virtio":
                disk = {"driver": "virtio-blk-pci", **thread}
                wiring.modules.append("virtio_blk")
            case "scsi":
                wiring.add("-device", {"driver": "virtio-scsi-pci", **controller})
                disk = {"driver": "scsi-hd", **on_controller}
                wiring.modules += ["sd_mod", "virtio_scsi"]
            case "ahci":
                wiring.add("-device", {"driver": "ahci", **controller})
                disk = {"driver": "ide-hd", **on_controller}
                wiring.modules += ["sd_mod", "ahci"]
            case "ide":  # the "pc" machine's own controller
                disk = {"driver": "ide-hd", "bus": "ide.0"}
                wiring.modules += ["sd_mod", "ata_piix"]
            case "nvme":
                disk = {"driver": "nvme"}
                wiring.modules.append("nvme")
                wiring.setup.append("until [ -e /dev/nvme0n1 ]; do sleep 0.1; done")
        names = {"id": f"{self.id}-device", "drive": self.id, "serial": self.id}
        wiring.add("-device", {**disk, **names, **self.properties})


@dataclass(frozen=True)
class Dimm:
    """For a machine with `memory_slots`. `backend` adds to its memory, or gives it another type."""

    id: str
    size_mib: int = 128
    backend: Mapping[str, object] = field(default_factory=dict)
    properties: Mapping[str, object] = field(default_factory=dict)

    @property
    def memory(self) -> dict[str, object]:
        ordinary = {"qom-type": "memory-backend-ram", "size": self.size_mib << 20}
        return {**ordinary, "id": f"{self.id}-ram", **self.backend}

    @property
    def device(self) -> dict[str, object]:
        return {"driver": "pc-dimm", "id": self.id, "memdev": f"{self.id}-ram", **self.properties}

    def plug(self, wiring: Wiring) -> None:
        wiring.add("-object", self.memory)
        wiring.add("-device", self.device)


def memory_slots(count: int) -> Args:
    return Args(["-m", f"slots={count},maxmem=4G"])


def create_image(path: Path, size_mib: int, format: str = "raw") -> Path:
    run("qemu-img", "create", "-q", "-f", format, path.absolute(), f"{size_mib}M")
    return path


def virtual_size(image: Path, format: str) -> int:
    """Not by qemu-img, which refuses the qcow2 image of a VM that runs with xsync."""
    if format == "raw":
        return image.stat().st_size
    with image.open("rb") as file:
        return int.from_bytes(file.read(32)[24:], "big")
