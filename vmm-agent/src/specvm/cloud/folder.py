# SPDX-License-Identifier: GPL-2.0-or-later
"""A VM's state folder, which only its user can enter."""

import fcntl
import hashlib
import json
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from specvm.cloud.settings import Forward, Settings
from specvm.errors import Error

# Each serves one client. The last is for `run` and `stop`, which so never wait for the user's.
MONITORS = ("qmp", "qmp2", "control")

_VERSION = 1
# A socket's path has 107 bytes at most, and this leaves 20 for the slash and the name.
_LONGEST_SOCKET_FOLDER = 87


@dataclass(frozen=True)
class Record:
    """`stamp` and `digest` are those of the image below the disk."""

    id: str
    stamp: str
    digest: str
    settings: Settings


def _all_vms() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (
        (state if state.is_absolute() else Path.home() / ".local/state") / "specvm/vms"
    ).resolve()


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name
        self.image = path / "image"  # a link, so that the download may move
        self.disk = path / "disk.qcow2"
        self.journal = path / "journal"
        self.seed = path / "seed.iso"
        self.uefi_code = path / "uefi-code.fd"
        self.uefi_variables = path / "uefi-variables.fd"
        self.console = path / "console.log"
        self.log = path / "qemu.log"
        self.pid = path / "pid"
        self.ssh_config = path / "ssh_config"
        self._record = path / "vm.json"
        # The sockets are always in the folder, but a long path to them goes through a link.
        self._sockets = path
        if len(bytes(path)) > _LONGEST_SOCKET_FOLDER:
            short = hashlib.sha256(bytes(path)).hexdigest()[:16]
            self._sockets = Path(f"/tmp/specvm-{os.geteuid()}/{short}")
        self.domain = str(self.socket(MONITORS[0]))

    @classmethod
    def named(cls, name: str) -> Self:
        """Creates it if need be."""
        path = _all_vms() / name
        # QEMU takes only UTF-8, and ssh_config can quote neither a line break nor a variable.
        if not str(path).isprintable() or "${" in str(path):
            raise Error(
                f"{str(path)!r} will not do for a VM. Set XDG_STATE_HOME to a plainer path."
            )
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)
            path.chmod(0o700)
        except OSError as error:
            raise Error(
                f"cannot create '{path}': {error.strerror}. Set XDG_STATE_HOME to another place."
            ) from None
        return cls(path.resolve())

    @classmethod
    def of(cls, domain: str) -> Self | None:
        """The folder of the VM with that QMP socket, whether it runs or not."""
        given = Path(domain)
        if "/" not in domain or given.name not in (f"{each}.sock" for each in MONITORS):
            return None
        # The host's last boot may have removed the link.
        linked = [each for each in map(cls, _all_vms().glob("*")) if each._sockets == given.parent]
        folder = linked[0] if linked else cls(given.parent.resolve())
        return folder if folder._record.is_file() else None

    def socket(self, name: str) -> Path:
        return self._sockets / f"{name}.sock"

    def link_sockets(self) -> None:
        """Make the paths of `socket` lead here."""
        if self._sockets == self.path:
            return
        links = self._sockets.parent
        links.mkdir(0o700, exist_ok=True)
        found = links.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o77:
            raise Error(
                f"'{links}' is not a private folder of yours. Remove it, or set XDG_STATE_HOME "
                "to a shorter path."
            )
        link(self._sockets, self.path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Against another `run` or `stop`."""
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def load(self) -> Record:
        try:
            fields = json.loads(self._record.read_bytes())
            if fields.pop("version") != _VERSION:
                raise Error(f"{self.name}: a later specvm has made this VM. Use that one.")
            settings = fields.pop("settings")
            settings["forward"] = tuple(Forward(**each) for each in settings["forward"])
            return Record(**fields, settings=Settings(**settings))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise Error(
                f"{self.name}: cannot use '{self._record}': {error}. Mend it, or remove the folder."
            ) from None

    def save(self, record: Record) -> None:
        write(self._record, json.dumps({"version": _VERSION, **asdict(record)}, indent=2).encode())

    def clear(self) -> None:
        """Leave no VM, but what tells why it did not boot."""
        # First, since the VM exists as long as its disk does.
        self.disk.unlink(missing_ok=True)
        for path in set(self.path.iterdir()) - {self._record, self.console, self.log}:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()

    def remove(self) -> None:
        self.clear()
        shutil.rmtree(self.path)
        if self._sockets.is_symlink():
            self._sockets.unlink()


def write(path: Path, content: bytes) -> None:
    """A private file, which is never missing or half written."""
    if path.exists() and path.read_bytes() == content:
        return
    draft = path.with_suffix(".new")
    draft.touch(0o600)
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def link(path: Path, target: Path) -> None:
    draft = path.with_suffix(".new")
    draft.unlink(missing_ok=True)
    draft.symlink_to(target)
    draft.replace(path)
