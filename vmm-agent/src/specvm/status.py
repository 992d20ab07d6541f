# SPDX-License-Identifier: GPL-2.0-or-later
"""The reply to query-speculation. Times are in seconds, sizes in bytes.

Kinds, sources and reasons stay strings, so that a newer QEMU can add to them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from specvm.rules import Rule, from_qmp


@dataclass(frozen=True)
class OpenSpeculation:
    """Neither committed nor failed. It fails by itself after `time_left`."""

    id: int
    age: float
    time_left: float
    owner: str = "operator"


@dataclass(frozen=True)
class Mark:
    """Output takes the `current` mark of a source, and leaves once that is `committed`."""

    current: int
    committed: int


@dataclass(frozen=True)
class Channel:
    """One ordered stream of output. `held_for` and `waits_for` tell of its oldest item.

    `waited` is the part of `held_for` in which it has been up to the sources in `waits_for`.
    """

    name: str
    kind: str
    allow: bool
    held_items: int
    held_bytes: int
    held_for: float
    waits_for: tuple[str, ...]
    action: str = "defer"  # of the open speculations
    waited: float = 0


@dataclass(frozen=True)
class Policy:
    """The `rules` by speculation. `unmatched` is what the guest has tried to reach beside them."""

    rules: Mapping[int, tuple[Rule, ...]] = field(default_factory=dict)
    unmatched: tuple[str, ...] = ()
    allowed_packets: int = 0
    allowed_bytes: int = 0
    reset_connections: int = 0


@dataclass(frozen=True)
class Timing:
    """How long the vCPUs were stopped for one kind of operation."""

    count: int
    last: float
    max: float
    total: float
    last_pages: int


@dataclass(frozen=True)
class Memory:
    """Host memory that checkpoints use, on top of guest RAM."""

    copy_on_write: bool
    private_bytes: int
    layer_bytes: int
    backend: str


@dataclass(frozen=True)
class Journal:
    """`error` tells why the VM waits for storage. The counters run from the start of QEMU.

    `write_through` tells why output waits until the images themselves have its writes.
    """

    path: str
    size: int
    used: int
    syncs: int = 0
    guest_flushes: int = 0
    early_flushes: int = 0
    error: str | None = None
    write_through: str | None = None


@dataclass(frozen=True)
class Hints:
    """What the guest's hints have done. `state` is "active" while the gate uses them."""

    state: str
    early_packets: int
    early_bytes: int
    waited_packets: int
    early_connections: int
    reset_connections: int


@dataclass(frozen=True)
class Mounts:
    """The guest's xsync mounts. Output that depends on them waits unless `agent` is "running"."""

    count: int
    agent: str
    syncs: int


@dataclass(frozen=True)
class SyncProgress:
    """How much of RAM and disks the first sync has yet to send, about."""

    remaining: int
    total: int
    # Set for a `progress` function: what keeps the sync from ending.
    waits_for: str | None = None


@dataclass(frozen=True)
class ReplicationCounters:
    """Totals of one session. `raw_bytes`, of which `ram_bytes` are RAM, became `wire_bytes`."""

    epochs: int
    raw_bytes: int
    ram_bytes: int
    wire_bytes: int
    pause: float


@dataclass(frozen=True)
class Supervision:
    """A supervisor's last report: its arbiter's identity, and what keeps it from working."""

    age: float
    arbiter: str | None
    error: str | None

    @property
    def alive(self) -> bool:
        """It reports every second, but an arbiter may keep it waiting for a few."""
        return self.age < 15


@dataclass(frozen=True)
class Replication:
    """The VM's part in replication. In state "off" the rest tells of the last session."""

    state: str
    role: str | None
    session: str | None
    on_loss: str | None
    link: str
    uri: str | None
    synced: bool
    epoch_age: float | None
    sync: SyncProgress | None
    counters: ReplicationCounters | None
    error: str | None
    confirm_restart: bool = False
    arbiter: str | None = None
    addresses: tuple[str, ...] = ()
    start_pending: bool = False
    supervisor: Supervision | None = None


@dataclass(frozen=True)
class Predictions:
    """The guest's questions. `pending` ones lack their real answer; the counts are totals."""

    controller: bool
    pending: int
    open: int
    questions: int
    refused: int
    predicted: int
    right: int
    wrong: int


def _parse_predictions(info: Mapping[str, Any]) -> Predictions:
    return Predictions(*(info[field.name] for field in fields(Predictions)))


@dataclass(frozen=True)
class Verification:
    """Counts of epochs and findings since it began. Without a `controller`, the VM waits."""

    controller: bool
    verifiers: tuple[str, ...]
    exempt: tuple[str, ...]
    pending: int
    pending_bytes: int
    passed: int
    passed_bytes: int
    findings: int


@dataclass(frozen=True)
class Status:
    xsync: bool
    rollback_enabled: bool
    open: tuple[OpenSpeculation, ...]
    marks: Mapping[str, Mark]
    held_bytes: int
    input_bytes: int
    channels: tuple[Channel, ...]
    waiting: tuple[str, ...]
    pause: Timing
    rollback: Timing
    resets: int
    stopped: float
    memory: Memory
    journal: Journal | None
    replication: Replication
    mounts: Mounts | None = None
    hints: Hints | None = None
    predictions: Predictions | None = None
    verification: Verification | None = None
    policy: Policy = field(default_factory=Policy)


def parse_status(info: Mapping[str, Any]) -> Status:
    memory = info["memory"]
    journal, mounts = info.get("journal"), info.get("mounts")
    return Status(
        xsync=info["xsync"],
        rollback_enabled=info["rollback-enabled"],
        open=tuple(
            OpenSpeculation(
                each["id"],
                each["age-ms"] / 1e3,
                each["deadline-ms"] / 1e3,
                each.get("owner", "operator"),
            )
            for each in info["open"]
        ),
        marks={each["source"]: Mark(each["current"], each["committed"]) for each in info["marks"]},
        held_bytes=info["held-bytes"],
        input_bytes=info["input-bytes"],
        channels=tuple(_parse_channel(each) for each in info["channels"]),
        waiting=tuple(info["waiting"]),
        pause=_parse_timing(info["pause"]),
        rollback=_parse_timing(info["rollback"]),
        resets=info["resets"],
        memory=Memory(
            memory["copy-on-write"],
            memory["private-bytes"],
            memory["layer-bytes"],
            memory.get("backend", "portable"),
        ),
        stopped=info.get("stopped-ns", 0) / 1e9,
        predictions=_parse_predictions(info["predictions"]) if "predictions" in info else None,
        hints=_parse_hints(info["hints"]) if "hints" in info else None,
        verification=_parse_verification(info["verification"]) if "verification" in info else None,
        mounts=Mounts(mounts["count"], mounts["agent"], mounts["syncs"]) if mounts else None,
        policy=_parse_policy(info["policy"]) if "policy" in info else Policy(),
        journal=_parse_journal(journal) if journal else None,
        replication=parse_replication(info.get("replication", {"state": "off"})),
    )


def parse_replication(info: Mapping[str, Any]) -> Replication:
    sync, counters = info.get("sync"), info.get("counters")
    return Replication(
        state=info["state"],
        role=info.get("role"),
        session=info.get("session"),
        on_loss=info.get("on-loss"),
        link=info.get("link", "none"),
        uri=info.get("uri"),
        synced=info.get("synced", False),
        epoch_age=info["epoch-age-ms"] / 1e3 if "epoch-age-ms" in info else None,
        sync=SyncProgress(sync["remaining"], sync["total"]) if sync else None,
        counters=_parse_counters(counters) if counters else None,
        error=info.get("error"),
        confirm_restart=info.get("confirm-restart", False),
        arbiter=info.get("arbiter"),
        addresses=tuple(info.get("addresses", ())),
        start_pending=info.get("start-pending", False),
        supervisor=_parse_supervisor(info["supervisor"]) if "supervisor" in info else None,
    )


def _parse_journal(info: Mapping[str, Any]) -> Journal:
    error = info.get("error")
    return Journal(
        path=info["path"],
        size=info["size"],
        used=info["used"],
        syncs=info["syncs"],
        guest_flushes=info["guest-flushes"],
        early_flushes=info["early-flushes"],
        error=error and _describe_storage_error(error),
        write_through=info.get("write-through"),
    )


def _describe_storage_error(info: Mapping[str, Any]) -> str:
    lasts = "" if info.get("recoverable", True) else ", until the VM is restarted"
    return f"cannot {info['operation']} {info['file']}: {info['reason']}{lasts}"


def _parse_policy(info: Mapping[str, Any]) -> Policy:
    return Policy(
        rules={each["id"]: tuple(map(from_qmp, each["rules"])) for each in info["speculations"]},
        unmatched=tuple(info["unmatched"]),
        allowed_packets=info["allowed-packets"],
        allowed_bytes=info["allowed-bytes"],
        reset_connections=info["reset-connections"],
    )


def _parse_hints(info: Mapping[str, Any]) -> Hints:
    return Hints(
        state=info["state"],
        early_packets=info["early-packets"],
        early_bytes=info["early-bytes"],
        waited_packets=info["waited-packets"],
        early_connections=info["early-connections"],
        reset_connections=info["reset-connections"],
    )


def _parse_verification(info: Mapping[str, Any]) -> Verification:
    return Verification(
        controller=info["controller"],
        verifiers=tuple(info["verifiers"]),
        exempt=tuple(info["exempt"]),
        pending=info["pending"],
        pending_bytes=info["pending-bytes"],
        passed=info["passed"],
        passed_bytes=info["passed-bytes"],
        findings=info["findings"],
    )


def _parse_supervisor(info: Mapping[str, Any]) -> Supervision:
    return Supervision(info["age-ms"] / 1e3, info.get("arbiter"), info.get("error"))


def _parse_counters(info: Mapping[str, Any]) -> ReplicationCounters:
    return ReplicationCounters(
        epochs=info["epochs"],
        raw_bytes=info["raw-bytes"],
        ram_bytes=info["ram-bytes"],
        wire_bytes=info["wire-bytes"],
        pause=info["pause-ns"] / 1e9,
    )


def _parse_channel(info: Mapping[str, Any]) -> Channel:
    return Channel(
        name=info["name"],
        kind=info["kind"],
        allow=info["allow"],
        held_items=info["held-items"],
        held_bytes=info["held-bytes"],
        held_for=info["held-ms"] / 1e3,
        waits_for=tuple(info["waits-for"]),
        action=info.get("action", "defer"),
        waited=info.get("waited-ms", info["held-ms"]) / 1e3,
    )


def _parse_timing(info: Mapping[str, Any]) -> Timing:
    return Timing(
        count=info["count"],
        last=info["last-ns"] / 1e9,
        max=info["max-ns"] / 1e9,
        total=info["total-ns"] / 1e9,
        last_pages=info["last-pages"],
    )
