# SPDX-License-Identifier: GPL-2.0-or-later
"""Who may go on alone: for each session, the first side to claim it, for ever."""

from pathlib import Path

from specvm.arbiter.base import Arbiter
from specvm.arbiter.folder import FolderArbiter
from specvm.errors import ArbiterError

__all__ = ["Arbiter", "open_arbiter"]


def open_arbiter(name: str) -> Arbiter:
    """Check an arbiter's name, without reaching out to it yet."""
    if name.startswith(("etcd://", "etcds://")):
        from specvm.arbiter.etcd import EtcdArbiter  # http.client and ssl are slow to load

        return EtcdArbiter(name)
    if name.startswith("/"):
        return FolderArbiter(Path(name))
    raise ArbiterError(
        f"{name!r} is not an arbiter. Write etcd://HOST:PORT, etcds://HOST:PORT, "
        "or the absolute path of a folder on shared storage."
    )
