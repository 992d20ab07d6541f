# SPDX-License-Identifier: GPL-2.0-or-later
"""The reply to query-speculation. Times are in seconds, sizes in bytes.

Kinds, sources and reasons stay strings, so that a newer QEMU can add to them.
"""

import functools
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from specvm.rules import Rule, from_qmp
from specvm.units import format_duration

if TYPE_CHECKING:
    import cattrs

_PER_SECOND = {"_ms": 1e3, "_ns": 1e9}

# Why a domain that should be protected is not.
EXPOSURES = {
    "standby-lost": "it has lost its standby",
    "link-down": "the link of its asynchronous pair is down",
    "takeover": "it has taken over from its primary",
    "switchover": "it has had no standby since its switchover",
    "restarted": "it has had no standby since it was started",
    "syncing": "its first sync has not ended",
    "sync-failed": "its first sync has failed",
    "primary-lost": "this standby has lost its primary",
    "waiting": "the guest waits, since the other side may run",
    "shut-off": "it is shut off on this host",
}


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
    """Totals of one session. `raw_bytes`, of which `ram_bytes` are RAM, became `wire_bytes`.

    `compared_bytes` of the disks were read to find what differs.
    """

    epochs: int
    raw_bytes: int
    ram_bytes: int
    wire_bytes: int
    pause: float
    compared_bytes: int = 0


@dataclass(frozen=True)
class Supervision:
    """A supervisor's last report: its arbiter's identity, and what keeps it from working."""

    age: float
    arbiter: str | None = None
    error: str | None = None

    @property
    def alive(self) -> bool:
        """It reports every second, but an arbiter may keep it waiting for a few."""
        return self.age < 15


@dataclass(frozen=True)
class Replication:
    """The VM's part in replication. In state "off" the rest tells of the last session.

    In state "trailing", a takeover would lose the last `lag` seconds.
    """

    state: str
    role: str | None = None
    session: str | None = None
    on_loss: str | None = None
    link: str = "none"
    uri: str | None = None
    synced: bool = False
    epoch_age: float | None = None
    sync: SyncProgress | None = None
    counters: ReplicationCounters | None = None
    error: str | None = None
    confirm_restart: bool = False
    arbiter: str | None = None
    addresses: tuple[str, ...] = ()
    start_pending: bool = False
    supervisor: Supervision | None = None
    asynchronous: bool = False
    lag: float | None = None
    old_copy: bool = False


@dataclass(frozen=True)
class Coverage:
    """Of a domain that `protect` has set up. The counts are the VM's, on whichever host.

    `state` is "protected", "standby", "unprotected" after `unprotect`, or "exposed": it should be
    protected, and is not. `error` tells why the last attempt to protect it again has failed.
    """

    state: str
    reason: str | None
    age: float | None
    error: str | None
    renews: bool
    peer: str | None
    failovers: int
    switchovers: int

    def __str__(self) -> str:
        if self.reason is None:
            return self.state
        age = "" if self.age is None else f" for {format_duration(self.age)}"
        return f"{self.state}{age}: {EXPOSURES.get(self.reason, self.reason)}"

    def as_json(self) -> dict[str, object]:
        """As a member of the reply to query-speculation, in QMP's manner."""
        members = asdict(self)
        if (age := members.pop("age")) is not None:
            members["age-ms"] = round(age * 1000)
        return {"protection": {key: each for key, each in members.items() if each is not None}}

    @property
    def advice(self) -> str:
        """What ends an exposure."""
        if self.reason == "syncing":
            return "Wait for the sync."
        if self.reason == "link-down":
            return (
                "It comes back by itself. If the standby is gone, use 'specvm protect'; if the "
                "primary is, 'specvm takeover --force'."
            )
        if self.reason in ("waiting", "primary-lost"):
            return "See the status of both sides, then use 'specvm takeover' or 'unprotect'."
        if self.reason == "shut-off":
            return "Protect the VM where it runs, or start it. 'specvm unprotect' ends this too."
        if not self.renews:
            return "Use 'specvm protect', or 'specvm unprotect' to leave it so."
        if self.error:
            return f"Its supervisor tries to protect it again, and fails: {self.error}"
        return "Its supervisor is to protect it again."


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


@dataclass(frozen=True)
class Verification:
    """Counts of intervals and findings since it began. Without a `controller`, the VM waits."""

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
    protection: Coverage | None = None


def parse_status(reply: Mapping[str, Any]) -> Status:
    info = _in_python_terms(reply)
    info["marks"] = {each["source"]: each for each in info["marks"]}
    info["policy"]["rules"] = {
        each["id"]: each["rules"] for each in reply["policy"]["speculations"]
    }
    info["replication"]["asynchronous"] = info["replication"].get("async", False)
    for speculation in info["open"]:
        speculation["time_left"] = speculation["deadline"]
    for channel in info["channels"]:
        channel["held_for"] = channel["held"]
        # A QEMU of the first release does not tell the two apart.
        channel.setdefault("waited", channel["held"])
    if error := (info.setdefault("journal", None) or {}).get("error"):
        lasts = "" if error["recoverable"] else ", until the VM is restarted"
        text = f"cannot {error['operation']} {error['file']}: {error['reason']}{lasts}"
        info["journal"]["error"] = text
    return _converter().structure(info, Status)


def _in_python_terms(value: Any) -> Any:
    """A copy in which "held-bytes" is "held_bytes", and "age-ms" is "age" in seconds."""
    if isinstance(value, list):
        return [_in_python_terms(each) for each in value]
    if not isinstance(value, Mapping):
        return value
    copy = {}
    for key, member in value.items():
        name = key.replace("-", "_")
        if per_second := _PER_SECOND.get(name[-3:]):
            copy[name[:-3]] = member / per_second
        else:
            copy[name] = _in_python_terms(member)
    return copy


@functools.cache
def _converter() -> "cattrs.BaseConverter":
    import cattrs

    # cattrs.Converter compiles code for each class, which takes longer than most commands run.
    converter = cattrs.BaseConverter(detailed_validation=False)
    converter.register_structure_hook(Rule, lambda info, _: from_qmp(info))
    return converter
