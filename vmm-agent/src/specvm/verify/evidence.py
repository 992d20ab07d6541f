# SPDX-License-Identifier: GPL-2.0-or-later
"""What is kept of a finding. It is the guest's data, so only its owner can read it."""

import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from specvm.verify.verifier import Finding, expand_home
from specvm.verify.view import Epoch


@dataclass(frozen=True)
class Incident:
    """A rollback for `findings`, each with its verifier's name.

    If the evidence could not be saved, `evidence` is None and `error` says why.
    """

    epoch: int
    findings: Sequence[tuple[str, Finding]]
    paused: bool
    evidence: Path | None = None
    error: str | None = None


def prepare_folder(folder: str | os.PathLike[str] | None) -> Path:
    """Fails now rather than at the first finding."""
    if folder is None:
        state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
        folder = Path(state, "specvm/evidence")
    path = expand_home(folder).absolute()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path).close()
    return path


def save(incident: Incident, vm: str, view: int, folder: Path) -> Incident:
    now = datetime.now(UTC)
    summary = {
        "vm": vm,
        "time": now.isoformat(),
        "epoch": incident.epoch,
        "paused": incident.paused,
        "findings": [
            {"verifier": name, **dataclasses.asdict(finding)} for name, finding in incident.findings
        ],
    }
    own = None
    try:
        own = Path(tempfile.mkdtemp(prefix=f"{now:%Y%m%dT%H%M%SZ}-", dir=folder))
        _write(own / "findings.json", json.dumps(summary, indent=2).encode() + b"\n")
        _write(own / "epoch.view", Epoch(incident.epoch, view).raw)
    except OSError as error:
        if own:
            shutil.rmtree(own, ignore_errors=True)
        return dataclasses.replace(incident, error=f"{folder}: {error.strerror}")
    return dataclasses.replace(incident, evidence=own)


def _write(path: Path, data: bytes | memoryview) -> None:
    path.touch(mode=0o600, exist_ok=False)
    path.write_bytes(data)
