# SPDX-License-Identifier: GPL-2.0-or-later
"""What keeps the guest's agent from answering, when that is not the agent's own fault."""

import time
from dataclasses import dataclass

from specvm.qemu.monitor import Monitor
from specvm.status import Journal, Status
from specvm.units import format_size

# Seconds without progress after which an obstacle that needs an operator ends a call.
_GRACE = 3

# What QEMU says of a journal-size that was not given.
_DEFAULT_SIZE = (1 << 64) - 1
_LARGEST_GROWN = 64 << 30

_RESTART = "and restart the VM"
# These last while a speculation is open. Without one, they pass by themselves.
_LIMITS = ("journal-full", "held-limit", "layer-limit")
_LASTING = ("storage-error", "fenced", "verifier-absent", "power-event")
_WAIT_FIXES = {
    "power-event": "The guest has powered off, suspended or panicked in a speculation. Commit "
    "that to let it happen, or fail it",
    "fenced": "The other side of its pair runs the VM, or may. See 'specvm status' on both",
    "verifier-absent": "Its verifiers are gone. Run 'specvm verify' again, or 'specvm unverify'",
    "verifier-behind": "Its verifiers are slower than the guest. Give them more --workers",
    "replica-behind": "The link or the standby is slower than the guest. Use a faster one, or "
    "'specvm unprotect'",
    "rewind": "A rewind is under way. Wait for its end",
    "hand-over": "A switchover is under way. Use the new primary afterwards",
}
_SOURCE_FIXES = {
    "explicit": "A prediction or a verifier holds it. See 'specvm status'",
    "disk": "The journal's storage is slow or stuck",
    "replica": "The standby does not answer. If it is gone for good, run 'specvm unprotect'",
    "mount": "The guest does not sync its xsync mounts. See whether specvm-agent runs there",
}
_STATE_FIXES = {
    "paused": "Resume it",
    "prelaunch": "Resume it",
    "suspended": "Wake it with 'virsh dompmwakeup' or system_wakeup",
    "io-error": "Mend its storage, then resume it",
    "inmigrate": "Wait for the end of its migration",
    "finish-migrate": "Use the host that it moves to",
    "postmigrate": "Use the host that it has moved to",
    "save-vm": "Wait for the end of its snapshot",
    "restore-vm": "Wait for the end of its snapshot",
    "debug": "Let it continue in the debugger",
}


@dataclass(frozen=True)
class Obstacle:
    cause: str
    fix: str
    lasting: bool  # it will hardly pass by itself


def way_to_run(state: str) -> str:
    return _STATE_FIXES.get(state, "Restart it")


def why_not_running(status: Status, state: str) -> str | None:
    """`state` is that of query-status."""
    if status.replication.state == "standby":
        return "this is a standby, whose guest runs elsewhere. Run the command on the primary."
    if status.replication.state in ("deposed", "unconfirmed"):
        return f"the guest is fenced here. {_WAIT_FIXES['fenced']}."
    if state != "running":
        return f"the guest cannot run a command in state '{state}'. {way_to_run(state)}."
    return None


def find_obstacle(monitor: Monitor, status: Status, channel: str) -> Obstacle | None:
    """`channel` is the agent's."""
    speculating = any(each.owner == "operator" for each in status.open)
    lasting = [*_LASTING, *(_LIMITS if speculating else ())]
    if status.waiting:
        # A fault of the storage also fills the journal.
        reason = next((each for each in lasting if each in status.waiting), status.waiting[0])
        fix = _fix(monitor, status, reason)
        return Obstacle(f"the VM had to wait ({reason})", fix, reason in lasting)
    for held in status.channels:
        if held.name == channel and held.waits_for:
            source = held.waits_for[0]
            return Obstacle(
                f"the agent's reply was held for '{source}'",
                _SOURCE_FIXES.get(source, "See 'specvm status'"),
                status.replication.state == "lost"
                or bool(source == "mount" and status.mounts and status.mounts.agent != "running"),
            )
    return None


def find_finding(state: str, before: Status, now: Status) -> Obstacle | None:
    """What a verifier has done to the VM between the two. `state` is that of query-status."""
    earlier = before.verification.findings if before.verification else 0
    if not now.verification or now.verification.findings <= earlier:
        return None
    cause, fix = "a verifier's finding rolled the VM back", "See what 'specvm verify' has printed"
    if state == "paused":
        cause += " and paused it"
        fix += ", then let the VM go on with 'virsh resume' or cont"
    return Obstacle(cause, fix, lasting=True)


def _has_fixed_journal_size(monitor: Monitor) -> bool:
    return any(
        monitor.execute("qom-get", {"path": f"/objects/{each['name']}", "property": "journal-size"})
        != _DEFAULT_SIZE
        for each in monitor.execute("qom-list", {"path": "/objects"})
        if each["type"] == "child<speculation>"
    )


def _journal_fix(monitor: Monitor, status: Status, journal: Journal) -> str:
    filled = f"Its speculations have filled the journal's {format_size(journal.size)}"
    enlarge = f"For a larger one, use 'specvm enable --journal-size' or journal-size=, {_RESTART}"
    if _has_fixed_journal_size(monitor):
        return f"{filled}, a size that was set. {enlarge}"
    if status.replication.state in ("syncing", "protected"):
        return f"{filled}, which grows only after 'specvm unprotect'. {enlarge}"
    if 2 * journal.size > _LARGEST_GROWN:
        return f"{filled}, which is as far as it grows. {enlarge}"
    return f"{filled}. To grow, it needs {format_size(2 * journal.size)} free beside {journal.path}"


def _fix(monitor: Monitor, status: Status, reason: str) -> str:
    journal = status.journal
    if reason == "journal-full" and journal:
        return _journal_fix(monitor, status, journal)
    if reason == "storage-error" and journal and journal.error:
        return f"QEMU {journal.error}. Make room there, or mend the device"
    if reason == "held-limit":
        most = max(status.channels, key=lambda channel: channel.held_bytes)
        return (
            f"Output has piled up on {most.name}, {format_size(most.held_bytes)} of it. Let it "
            "out with --allow; or raise the limit, with 'specvm enable --held-limit' or "
            f"held-limit=, {_RESTART}"
        )
    if reason == "layer-limit" and status.open:
        return (
            "Nested speculations keep too many copies of RAM. Commit or fail speculation "
            f"{status.open[0].id} first; or raise the limit, with 'specvm enable --layer-limit' "
            f"or layer-limit=, {_RESTART}"
        )
    return _WAIT_FIXES.get(reason, "See 'specvm status'")


class Progress:
    """Tells a VM that is stuck from one that is only slow, or that an operator just frees."""

    def __init__(self) -> None:
        self._signs: object = None
        self._since = 0.0

    def has_stopped(self, status: Status, obstacle: Obstacle | None) -> bool:
        signs: list[object] = [obstacle and obstacle.cause]
        if status.waiting:
            journal = status.journal
            signs += [status.held_bytes, journal and (journal.size, journal.used)]
        if signs != self._signs:
            self._signs, self._since = signs, time.monotonic()
        return bool(obstacle and obstacle.lasting) and time.monotonic() - self._since > _GRACE
