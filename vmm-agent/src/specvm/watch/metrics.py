# SPDX-License-Identifier: GPL-2.0-or-later
"""The status of VMs as Prometheus metrics. docs/monitoring.md lists them."""

import threading
import time
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from specvm.errors import Error
from specvm.history.types import History
from specvm.status import EXPOSURES, Coverage, Hints, Journal, Replication, Status
from specvm.watch.watcher import Sample, Watcher

# A name that ends in _total is a counter, and any other a gauge.
HELP = {
    "libvirt_up": "Whether libvirt listed its domains",
    "up": "Whether the VM answered",
    "xsync": "Whether xsync is on",
    "open_speculations": "Explicit speculations that are open",
    "open_age_seconds": "Age of the oldest of them",
    "held_bytes": "Held output",
    "held_items": "Packets, runs of bytes and events that are held",
    "held_age_seconds": "How long the oldest has been held",
    "source_wait_seconds": "The longest that the head of a channel has waited for a source",
    "input_bytes": "Input that is kept for replay",
    "waiting": "Whether the vCPUs wait, by reason",
    "checkpoints_total": "Checkpoints of explicit speculations",
    "checkpoint_seconds_total": "Time for which they stopped the vCPUs",
    "rollbacks_total": "Rollbacks",
    "rollback_seconds_total": "Time for which they stopped the vCPUs",
    "memory_bytes": "Host memory that checkpoints use",
    "journal_size_bytes": "Size of the journal",
    "journal_used_bytes": "Records that have not reached the images",
    "journal_syncs_total": "Syncs of the journal",
    "write_through": "Whether output waits for the images themselves, by reason",
    "guest_flushes_total": "Flushes by the guest",
    "early_flushes_total": "Flushes that did not wait for storage",
    "hints_active": "Whether the gate uses the guest's hints",
    "early_packets_total": "Packets that a hint let out at once",
    "early_bytes_total": "Their size",
    "waited_packets_total": "Packets that were held although the guest gave hints",
    "reset_connections_total": "Connections that ran ahead of a rollback or takeover",
    "mounts_stalled": "Whether output waits for an agent of xsync mounts that does not work",
    "questions_total": "Questions that the guest has asked",
    "questions_refused_total": "Calls that were malformed or past a limit",
    "predictions_right_total": "Predictions that have committed",
    "predictions_wrong_total": "Predictions that have rolled the VM back",
    "epochs_passed_total": "Intervals that the verifiers have passed",
    "epochs_pending": "Closed intervals that have yet to pass",
    "findings_total": "Rollbacks that verifiers have caused",
    "replication_state": "1 for the present state",
    "supervised": "Whether a supervisor reports, and nothing keeps it from working",
    "epoch_age_seconds": "Time since the last epoch was acknowledged",
    "lag_seconds": "What a takeover of an asynchronous standby would lose",
    "sync_remaining_bytes": "What the sync has yet to send",
    "epochs_total": "Epochs of this session",
    "replicated_bytes_total": "RAM and disk data of this session",
    "wire_bytes_total": "What that took on the link",
    "epoch_pause_seconds_total": "Time for which epochs stopped the vCPUs",
    "exposed": "Whether the VM should be protected, and is not",
    "exposed_reason": "1 for the present reason",
    "exposed_seconds": "How long that has been so",
    "renewal_failing": "Whether the supervisor's last attempt to protect it again has failed",
    "failovers_total": "Takeovers of this VM that were not planned",
    "switchovers_total": "Those that were",
    "points_readable": "Whether the restore points can be listed",
    "points": "Restore points",
    "points_lost": "Those of them that cannot be used",
    "points_bytes": "The space that they take",
    "points_limit_bytes": "The space that they may take",
    "points_newest_age_seconds": "Age of the newest that can be used",
    "points_interval_seconds": "Time between periodic points",
    "points_schedule_failing": "Whether the last periodic point could not be kept",
}

# Series that exist at 0 too, so that an alert can compare them.
_STATES = ("off", "syncing", "protected", "lost", "deposed", "unconfirmed", "standby", "trailing")
_REASONS = (
    *("held-limit", "layer-limit", "journal-full", "storage-error"),
    *("power-event", "replica-behind", "fenced", "hand-over"),
    *("verifier-behind", "verifier-absent"),
)
_WRITE_THROUGH_REASONS = ("no-marker", "frozen", "paused", "journal-missing")

_Point = tuple[str, Mapping[str, str], float]


def _gate(status: Status) -> Iterator[_Point]:
    # The queues of a NIC are channels with one name.
    for name in dict.fromkeys(channel.name for channel in status.channels):
        queues = [channel for channel in status.channels if channel.name == name]
        yield "held_bytes", {"channel": name}, sum(each.held_bytes for each in queues)
        yield "held_items", {"channel": name}, sum(each.held_items for each in queues)
        yield "held_age_seconds", {"channel": name}, max(each.held_for for each in queues)
    for source in status.marks:
        ages = [each.waited for each in status.channels if source in each.waits_for]
        yield "source_wait_seconds", {"source": source}, max(ages, default=0)
    yield "input_bytes", {}, status.input_bytes
    for reason in dict.fromkeys([*_REASONS, *status.waiting]):
        yield "waiting", {"reason": reason}, reason in status.waiting


def _speculations(status: Status) -> Iterator[_Point]:
    yield "xsync", {}, status.xsync
    yield "open_speculations", {}, len(status.open)
    yield "open_age_seconds", {}, status.open[0].age if status.open else 0
    yield "checkpoints_total", {}, status.pause.count
    yield "checkpoint_seconds_total", {}, status.pause.total
    yield "rollbacks_total", {}, status.rollback.count
    yield "rollback_seconds_total", {}, status.rollback.total
    yield "memory_bytes", {}, status.memory.private_bytes + status.memory.layer_bytes


def _journal(journal: Journal) -> Iterator[_Point]:
    yield "journal_size_bytes", {}, journal.size
    yield "journal_used_bytes", {}, journal.used
    yield "journal_syncs_total", {}, journal.syncs
    for reason in _WRITE_THROUGH_REASONS:
        yield "write_through", {"reason": reason}, reason == journal.write_through
    yield "guest_flushes_total", {}, journal.guest_flushes
    yield "early_flushes_total", {}, journal.early_flushes


def _hints(hints: Hints) -> Iterator[_Point]:
    yield "hints_active", {}, hints.state == "active"
    yield "early_packets_total", {}, hints.early_packets
    yield "early_bytes_total", {}, hints.early_bytes
    yield "waited_packets_total", {}, hints.waited_packets
    yield "reset_connections_total", {}, hints.reset_connections


def _replication(now: Replication) -> Iterator[_Point]:
    for state in dict.fromkeys([*_STATES, now.state]):
        yield "replication_state", {"state": state}, state == now.state
    if now.state == "off":
        return
    yield (
        "supervised",
        {},
        bool(now.supervisor and now.supervisor.alive and not now.supervisor.error),
    )
    if now.epoch_age is not None:
        yield "epoch_age_seconds", {}, now.epoch_age
    if now.lag is not None:
        yield "lag_seconds", {}, now.lag
    if now.sync:
        yield "sync_remaining_bytes", {}, now.sync.remaining
    if now.counters:
        yield "epochs_total", {}, now.counters.epochs
        yield "replicated_bytes_total", {}, now.counters.raw_bytes
        yield "wire_bytes_total", {}, now.counters.wire_bytes
        yield "epoch_pause_seconds_total", {}, now.counters.pause


def _coverage(now: Coverage) -> Iterator[_Point]:
    yield "exposed", {}, now.state == "exposed"
    for reason in EXPOSURES:
        yield "exposed_reason", {"reason": reason}, reason == now.reason
    if now.age is not None or now.state != "exposed":
        yield "exposed_seconds", {}, now.age or 0
    yield "renewal_failing", {}, now.error is not None
    yield "failovers_total", {}, now.failovers
    yield "switchovers_total", {}, now.switchovers


def _history(history: History) -> Iterator[_Point]:
    times = [each.time for each in history.points if not each.problem]
    yield "points", {}, len(history.points)
    yield "points_lost", {}, len(history.points) - len(times)
    yield "points_bytes", {}, history.size
    yield "points_limit_bytes", {}, history.limit
    if times:
        yield "points_newest_age_seconds", {}, max(time.time() - max(times), 0)
    if history.schedule:
        yield "points_interval_seconds", {}, history.schedule.interval
        yield "points_schedule_failing", {}, history.schedule.error is not None


def _points(sample: Sample) -> Iterator[_Point]:
    if sample.status or sample.error:
        yield "up", {}, sample.status is not None
    if sample.coverage:
        yield from _coverage(sample.coverage)
    if sample.history:
        yield "points_readable", {}, isinstance(sample.history, History)
    if isinstance(sample.history, History):
        yield from _history(sample.history)
    if status := sample.status:
        yield from _speculations(status)
        yield from _gate(status)
        if status.journal:
            yield from _journal(status.journal)
        if status.hints:
            yield from _hints(status.hints)
        if asked := status.predictions:
            yield "questions_total", {}, asked.questions
            yield "questions_refused_total", {}, asked.refused
            yield "predictions_right_total", {}, asked.right
            yield "predictions_wrong_total", {}, asked.wrong
        if verified := status.verification:
            yield "epochs_passed_total", {}, verified.passed
            yield "epochs_pending", {}, verified.pending
            yield "findings_total", {}, verified.findings
        if status.mounts:
            yield "mounts_stalled", {}, status.mounts.count > 0 and status.mounts.agent != "running"
        yield from _replication(status.replication)


class _Collector(Collector):
    def __init__(self, watcher: Watcher, lists_domains: bool) -> None:
        self._watcher = watcher
        self._lists_domains = lists_domains
        self._one_scrape = threading.Lock()

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for name, labels, value in self._all_points():
            if name not in families:
                kind = "counter" if name.endswith("_total") else "gauge"
                families[name] = Metric(f"specvm_{name.removesuffix('_total')}", HELP[name], kind)
            families[name].add_sample(f"specvm_{name}", dict(labels), float(value))
        yield from families.values()

    def _all_points(self) -> Iterator[_Point]:
        try:
            with self._one_scrape:
                samples = self._watcher.sample()
        except Error:
            yield "libvirt_up", {}, 0
            return
        if self._lists_domains:
            yield "libvirt_up", {}, 1
        for sample in samples:
            for name, labels, value in _points(sample):
                yield name, {"domain": sample.name, **labels}, value


def registry(watcher: Watcher, *, lists_domains: bool) -> CollectorRegistry:
    """Asks the VMs anew at each scrape."""
    made = CollectorRegistry()
    made.register(_Collector(watcher, lists_domains))
    return made
