# SPDX-License-Identifier: GPL-2.0-or-later
"""Debian's databases and storage benchmarks, with their data on ext4 on a disk of its own.

The small guest mounts Debian's image read-only and runs its programs in a chroot.
That boots in seconds, and a power cut can harm nothing but the data.
"""

import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from lab.cache import cached
from lab.guests import debian
from lab.guests.agent import tcp_service
from lab.host import PATIENCE, run
from lab.machines.devices import Device, Disk, Nic, create_image
from lab.machines.machine import Machine
from lab.machines.vm import LabVM, boot
from lab.network.lines import Lines
from lab.storage.powercut import Storage

DATA_DEVICE = "/dev/vdb"
SPARE_PORT = 7000

_SQLITE_PORTS = {"delete": 7001, "wal": 7002}
ENTER_DEBIAN = """
mount -t ext4 -o ro "${debian:-/dev/vda}" /mnt
for folder in dev proc sys; do mount --bind /$folder /mnt/$folder; done
mkdir -p /dev/shm
for folder in dev/shm run tmp; do mount -t tmpfs -o mode=1777 tmpfs /mnt/$folder; done
ip link set lo up
"""
_DEBIAN_SHELL = "set -e; PATH=$(echo /usr/lib/postgresql/*/bin):/usr/sbin:/usr/bin; cd /;"
_AS_POSTGRES = "setpriv --reuid postgres --regid postgres --clear-groups"
PG_CTL = f"{_AS_POSTGRES} pg_ctl -D /srv/postgresql -l /tmp/postgresql.log -t 300"
# Debian's own cluster, because initdb takes a minute under emulation.
_FORMAT = f"""
mke2fs -q -t ext4 -b 4096 -E lazy_itable_init=0,lazy_journal_init=0 {DATA_DEVICE}
mount {DATA_DEVICE} /srv
cp -a /var/lib/postgresql/*/main /srv/postgresql
cp -a /etc/postgresql/*/main/pg_hba.conf /etc/postgresql/*/main/pg_ident.conf /srv/postgresql
cat /etc/postgresql/*/main/conf.d/lab.conf - >/srv/postgresql/postgresql.conf <<SETTINGS
unix_socket_directories = '/tmp'
autovacuum = off
max_wal_size = 256MB
SETTINGS
"""


def in_debian(script: str) -> str:
    """A command of the small guest that runs this in Debian, once that is entered."""
    quoted = shlex.quote(f"{_DEBIAN_SHELL} export PGHOST=/tmp PGUSER=postgres; {script}")
    return f"chroot /mnt /bin/sh -c {quoted}"


class DatabaseGuest:
    """/srv is the data disk, once mounted."""

    def __init__(self, vm: LabVM) -> None:
        self.vm = vm

    def run(self, script: str, timeout: float = 3 * PATIENCE) -> str:
        """Run a shell script in Debian. The first command that fails ends it."""
        return self.vm.agent.run(in_debian(script), timeout)

    def mount(self) -> None:
        self.run(f"mount {DATA_DEVICE} /srv")

    def postgres(self, action: str) -> None:
        """Start or stop the server."""
        self.run(f"{PG_CTL} {action}")

    def start_sshd(self) -> None:
        self.vm.agent.run(
            "set -e; mkdir -p /root /etc /mnt/run/sshd; ln -s /mnt/etc/ssh /etc/ssh\n"
            "mount -t tmpfs -o mode=700 home /root; mount --bind /root /mnt/root"
        )
        self.run("/usr/sbin/sshd")

    def sqlite(self, journal_mode: str = "delete") -> Lines:
        """An outsider's connection to sqlite3, on one database for each mode. Once a boot."""
        port = _SQLITE_PORTS[journal_mode]
        shell = f"chroot /mnt /usr/bin/sqlite3 -bail /srv/{journal_mode}.sqlite"
        self.vm.agent.run(tcp_service(port, shell, once=True))
        client = self.vm.connect(port)
        # Below EXTRA, SQLite itself may lose its last commit in a power cut.
        client.ask(f"PRAGMA synchronous = EXTRA; PRAGMA journal_mode = {journal_mode};")
        return client


def database_machine(
    data: Disk, speculation: Mapping[str, object] | None, *more: Device, system: Path | None = None
) -> Machine:
    root = Disk("system", system or debian.image(), node={"read-only": True})
    return Machine(
        memory_mib=768,
        devices=[root, data, *more],
        modules=["crc32c_generic", "ext4"],
        speculation=speculation,
    )


def enter_debian(vm: LabVM) -> DatabaseGuest:
    """Once for each boot of a `database_machine`."""
    vm.agent.run(f"set -e; {ENTER_DEBIAN}")
    return DatabaseGuest(vm)


@contextmanager
def boot_databases(
    data: Disk, speculation: Mapping[str, object] | None, *more: Device
) -> Iterator[DatabaseGuest]:
    network = Nic("net", forward=[debian.POSTGRES_PORT, SPARE_PORT, *_SQLITE_PORTS.values()])
    with boot(database_machine(data, speculation, network, *more)) as vm:
        yield enter_debian(vm)


def cut_power(guest: DatabaseGuest, storage: Storage, clients: Iterable[Lines]) -> list[list[int]]:
    """Power off storage and VM. Returns the numbers that still reached each client."""

    def numbers(client: Lines) -> Iterator[int]:
        with suppress(EOFError, ConnectionError):
            while (line := client.receive()) and line.isdigit():
                yield int(line)

    storage.power_off()
    guest.vm.kill()
    return [list(numbers(client)) for client in clients]


def data_template(pgbench_scale: int) -> Path:
    """A raw image with a PostgreSQL cluster, and pgbench's tables unless the scale is 0."""

    def build(folder: Path) -> None:
        image = create_image(folder / "data.img", 1024)
        with boot_databases(data_disk(image, unsafe=True), None) as guest:
            guest.run(_FORMAT)
            if pgbench_scale:
                guest.postgres("start")
                guest.run(f"pgbench -q -i -I dtGvp -s {pgbench_scale}", 10 * PATIENCE)
                guest.postgres("stop")
            guest.run("umount /srv")

    inputs = [str(debian.image()), _FORMAT, str(pgbench_scale)]
    return cached("database", inputs, build) / "data.img"


def create_data_image(path: Path, pgbench_scale: int = 0) -> Path:
    run("cp", "--sparse=always", data_template(pgbench_scale), path)
    return path


def data_disk(image: Path, *, unsafe: bool = False, id: str = "data") -> Disk:
    """With `unsafe`, QEMU ignores flushes, as with cache=unsafe."""
    return Disk(id, image, node={"cache": {"no-flush": unsafe}})
