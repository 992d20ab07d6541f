# SPDX-License-Identifier: GPL-2.0-or-later
"""A VM's status as text for people."""

from collections.abc import Iterator

from specvm.status import (
    Channel,
    Coverage,
    Hints,
    Policy,
    Replication,
    Status,
    Supervision,
    SyncProgress,
    Timing,
    Verification,
)
from specvm.units import format_duration, format_size

_STATE_NOTES = {
    "lost": ", output is held until 'specvm unprotect'",
    "deposed": ", the standby has taken over",
    "unconfirmed": ", the other side may be running; the guest waits for 'specvm unprotect'",
}
_HINT_NOTES = {
    "no-driver": "none, the guest has not loaded the specvm driver",
    "no-tracker": "none, the guest's tracker does not run",
}
_AGENT_NOTES = {
    "absent": "is absent: output is held until specvm-agent runs in the guest",
    "late": "does not answer: output is held until it does",
    "failed": "has failed: a mount has lost writes, so reset the guest",
}
# Without "ending", which passes by itself in a moment.
_WRITE_THROUGH_NOTES = {
    "no-marker": "a block device or NBD disk can have no marker, and xsync is off",
    "frozen": "the guest's file systems are frozen",
    "paused": "the VM is paused",
    "journal-missing": "the journal's file is gone. Move away what has taken its place, or let "
    "QEMU write to its folder",
}


def format_status(status: Status) -> str:
    return _lines(_rows(status))


def format_coverage(coverage: Coverage) -> str:
    return _lines(_coverage_rows(coverage))


def _lines(rows: Iterator[tuple[str, str]]) -> str:
    return "\n".join(f"{label + ':':<12}{text}" for label, text in rows)


def _rows(status: Status) -> Iterator[tuple[str, str]]:
    if not status.open:
        yield "open", "none" if status.rollback_enabled else "none (rollback=off)"
    for each in status.open:
        age, left = format_duration(each.age), format_duration(each.time_left)
        whose = "" if each.owner == "operator" else f" ({each.owner})"
        yield "open", f"{each.id}{whose}, began {age} ago, fails in {left}"
    yield from _policy_rows(status.policy, bool(status.open))
    holding = [channel for channel in status.channels if channel.held_items]
    if not holding:
        yield "held", "nothing"
    for channel in holding:
        yield "held", _held(channel)
    if status.waiting:
        yield "VM waits", ", ".join(status.waiting)
    if allowed := sorted({channel.name for channel in status.channels if channel.allow}):
        yield "allowed", ", ".join(allowed)
    if status.verification:
        yield "verifiers", _verification(status.verification)
    yield "pauses", _timing(status.pause)
    yield "rollbacks", _timing(status.rollback)
    yield "memory", format_size(status.memory.private_bytes + status.memory.layer_bytes) + " extra"
    yield "xsync", "on" if status.xsync else "off"
    if status.hints:
        yield "hints", _hints(status.hints)
    if asked := status.predictions:
        waits = f"{asked.pending} pending" + ("" if asked.controller else ", no controller")
        score = f"{asked.right} predicted right, {asked.wrong} wrong"
        yield "questions", f"{asked.questions} asked, {score}, {asked.refused} refused, {waits}"
    if (mounts := status.mounts) and mounts.count:
        agent = _AGENT_NOTES.get(mounts.agent, mounts.agent)
        yield "mounts", f"{mounts.count} xsync, agent {agent}"
    if journal := status.journal:
        used, size = format_size(journal.used), format_size(journal.size)
        yield "journal", f"{journal.path}, {used} of {size} used"
        if why := _WRITE_THROUGH_NOTES.get(journal.write_through or ""):
            yield "writes", f"go through to the images, since {why}"
        if journal.error:
            yield "storage", journal.error
    yield from _replication_rows(status.replication)
    if status.protection:
        yield from _coverage_rows(status.protection)


def _coverage_rows(now: Coverage) -> Iterator[tuple[str, str]]:
    if now.state == "exposed":
        yield "protection", f"{now}. {now.advice}"
    elif now.state == "unprotected":
        yield "protection", "ended on purpose"
    else:
        yield "protection", f"{now.state}, with {now.peer}"
    if now.failovers or now.switchovers:
        yield "takeovers", f"{now.failovers} by failover, {now.switchovers} by switchover"


def _policy_rows(policy: Policy, is_open: bool) -> Iterator[tuple[str, str]]:
    for id, rules in policy.rules.items():
        for rule in rules:
            addresses = f" ({', '.join(rule.addresses)})" if rule.addresses else ""
            yield "rule", f"{id}, {rule}{addresses}"
    if policy.unmatched and is_open:
        yield "no rule", ", ".join(policy.unmatched)
    if policy.allowed_packets:
        size, resets = format_size(policy.allowed_bytes), policy.reset_connections
        yield (
            "by rules",
            f"{policy.allowed_packets} packets ({size}) left, {resets} connections reset",
        )


def _replication_rows(now: Replication) -> Iterator[tuple[str, str]]:
    yield "replica", _replication_state(now)
    if now.session:
        on_loss = f", on-loss={now.on_loss}" if now.on_loss else ""
        on_loss = ", async" if now.asynchronous else on_loss
        yield "session", f"{now.session}, as {now.role}{on_loss}"
    if now.uri or now.error:
        where, why = f", {now.uri}" if now.uri else "", f": {now.error}" if now.error else ""
        yield "link", now.link + where + why
    if now.counters and now.counters.epochs:
        age = "" if now.epoch_age is None else f", last {format_duration(now.epoch_age)} ago"
        raw, wire = format_size(now.counters.raw_bytes), format_size(now.counters.wire_bytes)
        yield "epochs", f"{now.counters.epochs}{age}, {raw} sent as {wire}"
    if now.supervisor or now.arbiter:
        yield "supervisor", _supervision(now.supervisor)


def _supervision(supervisor: Supervision | None) -> str:
    if not supervisor:
        return "none, so this side does not fail over by itself"
    if not supervisor.alive:
        return f"silent for {format_duration(supervisor.age)}"
    return supervisor.error or ("ready" if supervisor.arbiter else "running, without an arbiter")


def _replication_state(now: Replication) -> str:
    if now.lag is not None:
        progress = f", catching up, {format_progress(now.sync)}" if now.sync else ""
        return f"{now.state}, {format_duration(now.lag)} behind{progress}"
    if now.sync:
        return f"{now.state}, {format_progress(now.sync)}"
    if now.state == "standby":
        if now.synced:
            return "standby, can take over" + (" with --force" if now.asynchronous else "")
        return "standby, has no whole epoch yet" + (", but its old disks" if now.old_copy else "")
    return now.state + _STATE_NOTES.get(now.state, "")


def format_progress(sync: SyncProgress) -> str:
    return f"{format_size(sync.remaining)} of {format_size(sync.total)} to go"


def _verification(now: Verification) -> str:
    if not now.controller:
        return "gone, so the VM waits for 'specvm verify' or 'specvm unverify'"
    text = f"{', '.join(now.verifiers)}; {now.passed} intervals passed, {now.pending} pending"
    text += f", {now.findings} rolled back" if now.findings else ""
    return text + (f"; not checked: {', '.join(now.exempt)}" if now.exempt else "")


def _hints(hints: Hints) -> str:
    text = _HINT_NOTES.get(hints.state, hints.state)
    if hints.state == "active" or hints.early_packets:
        text += (
            f", {hints.early_packets} packets ({format_size(hints.early_bytes)}) left early, "
            f"{hints.waited_packets} waited"
        )
    if hints.reset_connections:
        text += f", {hints.reset_connections} connections reset"
    return text


def _held(channel: Channel) -> str:
    return (
        f"{channel.name}, {format_size(channel.held_bytes)} for "
        f"{format_duration(channel.held_for)}, "
        f"waits for {' and '.join(channel.waits_for) or 'its receiver'}"
    )


def _timing(timing: Timing) -> str:
    if not timing.count:
        return "none"
    return (
        f"{timing.count}, last {format_duration(timing.last)}, "
        f"mean {format_duration(timing.total / timing.count)}, "
        f"longest {format_duration(timing.max)}"
    )
