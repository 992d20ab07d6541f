# SPDX-License-Identifier: GPL-2.0-or-later
"""See to it that each side has a supervisor, and that both have the same arbiter."""

import fcntl
import hashlib
import os
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from specvm.arbiter import Arbiter
from specvm.errors import ArbiterError, ReplicationError
from specvm.locations import find_command
from specvm.protection.hosts import host_of
from specvm.replication.session import query
from specvm.virt.monitor import LibvirtMonitor

UNIT = "specvm-supervisor.service"

_SYSTEM = "qemu:///system"
_PATIENCE = 20.0
# A report from before this may still be about the domain's last arbiter.
_SETTLING_TIME = 3.0
_POLL_INTERVAL = 0.02


def start_supervisor(side: LibvirtMonitor, since: float) -> str | None:
    """Start one if the domain is on this machine. Returns a remark if it is not systemd's.

    Here and below, a supervisor counts if it has reported after the monotonic time `since`.
    """
    uri = str(side.connection.getURI())
    if host_of(uri) or _is_supervised(side, since) or (uri == _SYSTEM and _start_unit()):
        return None
    uuid = str(side.domain.UUIDString())
    log = _log_folder() / f"supervisor-{uuid}-{hashlib.sha256(uri.encode()).hexdigest()[:8]}.log"
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("a") as output:
            # The supervisor inherits the lock with its standard error.
            fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
            process = subprocess.Popen(
                [*find_command(), "--connect", uri, "supervise", uuid],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd="/",
                start_new_session=True,
            )
    except BlockingIOError:
        return None
    except OSError as error:
        raise ReplicationError(
            f"{side.name}: cannot start a supervisor: {error}. Run 'specvm supervise --all'."
        ) from None
    return (
        f"On {socket.gethostname()}, the supervisor for {uri} is process {process.pid}, and logs "
        f"to {log}. Nothing restarts it: for that, run {UNIT} or 'specvm supervise --all'."
    )


def await_supervisors(sides: Sequence[LibvirtMonitor], arbiter: Arbiter, since: float) -> None:
    identity, started = arbiter.identity(), time.monotonic()
    for side in sides:
        while True:
            report = query(side).supervisor
            waited = time.monotonic() - started
            is_new = report is not None and report.age < time.monotonic() - since
            if report and is_new and report.arbiter == identity and not report.error:
                break
            if report and report.age < waited - _SETTLING_TIME and report.error:
                raise ArbiterError(f"{side.name}: its supervisor says: {report.error}")
            if report and report.age < waited - _SETTLING_TIME and report.arbiter:
                raise ArbiterError(
                    f"{side.name}: on that host, {arbiter.name} is another arbiter than here. "
                    "Both hosts must reach the same etcd or shared folder."
                )
            if waited > _PATIENCE:
                raise ReplicationError(
                    f"{side.name}: no supervisor runs on that host, so nothing would fail over. "
                    f"There, use 'systemctl enable --now {UNIT}' or 'specvm supervise --all'."
                )
            time.sleep(_POLL_INTERVAL)


def _is_supervised(side: LibvirtMonitor, since: float) -> bool:
    """Whether one is reporting now. One that has just died has a recent report too."""
    while (report := query(side).supervisor) and report.age < _SETTLING_TIME:
        if report.age < time.monotonic() - since:
            return True
        time.sleep(_POLL_INTERVAL)
    return False


def _start_unit() -> bool:
    if not Path("/run/systemd/system").is_dir():
        return False
    quiet = ["systemctl", "--quiet", "--no-ask-password"]
    return any(
        subprocess.run([*quiet, *words, UNIT], capture_output=True, check=False).returncode == 0
        for words in (["is-active"], ["enable", "--now"])
    )


def _log_folder() -> Path:
    if os.geteuid() == 0:
        return Path("/var/log/specvm")
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "specvm"
