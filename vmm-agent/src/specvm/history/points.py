# SPDX-License-Identifier: GPL-2.0-or-later
"""Keeping, listing and forgetting restore points, and going back to them."""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from specvm.history.types import History, Point, Rewound, Schedule
from specvm.qemu import jobs
from specvm.qemu.monitor import Monitor

_LONGEST_NOTE = 1024
_LONGEST_MS = 2**62


def check_name(name: str) -> str:
    """QEMU checks the rest, but could not read these."""
    if not name.strip():
        raise ValueError("a restore point needs a name")
    if any(each == "\0" or "\ud800" <= each <= "\udfff" for each in name):
        raise ValueError(f"{name!r} is not UTF-8 text. Choose another name")
    return name.strip()


def as_note(text: str) -> str:
    """As much of it as fits."""
    cut = text.replace("\0", " ").encode(errors="replace")[:_LONGEST_NOTE]
    return cut.decode(errors="ignore")


def keep(monitor: Monitor, name: str | None, note: str) -> str:
    """Without a name, the time is one."""
    name = datetime.now().isoformat(timespec="milliseconds") if name is None else check_name(name)
    return jobs.run(monitor, "keep", {"name": name, "note": as_note(note)})["point"]


def start_keeping_before(monitor: Monitor, speculation: int, note: str) -> Callable[..., str]:
    job = jobs.start(monitor, "keep", {"speculation": speculation, "note": as_note(note)})
    return lambda meanwhile=None: jobs.finish(monitor, job, meanwhile)["point"]


def _milliseconds(seconds: float | None) -> int | None:
    if seconds is not None and not 0 < seconds * 1000 < _LONGEST_MS:
        raise ValueError(f"{seconds:g} s is no time to keep points by")
    return None if seconds is None else max(round(seconds * 1000), 1)


def keep_every(
    monitor: Monitor, interval: float | None, count: int | None, age: float | None
) -> None:
    schedule = {"interval-ms": _milliseconds(interval) or 0, "age-ms": _milliseconds(age)}
    jobs.run(monitor, "keep-every", {**schedule, "count": count})


def forget(monitor: Monitor, name: str | None) -> None:
    """Without a name, all."""
    jobs.run(monitor, "forget", {"all": True} if name is None else {"name": name})


def forget_undo(monitor: Monitor) -> None:
    jobs.run(monitor, "forget", {})


def rewind(monitor: Monitor, name: str | None) -> Rewound:
    """Without a name, an undo."""
    from specvm.guest.refresh import refresh

    state = jobs.run(monitor, "rewind", {"name": name})
    return Rewound(state["point"], state["kept"], refresh(monitor))


def _schedule(info: Mapping[str, Any]) -> Schedule | None:
    if (found := info.get("schedule")) is None:
        return None
    age = found["age-ms"] / 1000 if "age-ms" in found else None
    return Schedule(found["interval-ms"] / 1000, found["count"], age, info.get("schedule-error"))


def history(monitor: Monitor) -> History:
    info = monitor.execute("query-speculation-history", None)
    points = tuple(
        Point(
            name=each["name"],
            kind=each["kind"],
            note=each["note"],
            time=each["time-us"] / 1e6,
            size=each["size"],
            problem=each.get("problem"),
        )
        for each in info["points"]
    )
    return History(
        points=points,
        size=info["size"],
        limit=info["limit"],
        path=info.get("path"),
        encrypted=info["encrypted"],
        undo=info.get("undo"),
        schedule=_schedule(info),
    )
