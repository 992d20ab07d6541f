# SPDX-License-Identifier: GPL-2.0-or-later
"""What the cluster knows of the other nodes, and this node's attributes."""

import logging
import subprocess
from dataclasses import dataclass

from specvm.pacemaker.request import Request
from specvm.virt.document import Element, attribute, parse

_log = logging.getLogger("specvm")

_TOOL_TIMEOUT = 20


@dataclass(frozen=True)
class Other:
    """The resource's instance on another node. `note` is what it has last told us."""

    node: str
    is_online: bool
    is_leaving: bool
    is_promoted: bool
    note: str


@dataclass(frozen=True)
class View:
    """`is_certain` if fencing is on and done, so that `others` are all that can be active."""

    is_certain: bool = False
    others: tuple[Other, ...] = ()

    @property
    def is_alone(self) -> bool:
        return self.is_certain and not self.others

    @property
    def partner(self) -> Other | None:
        """An instance that can take a standby."""
        fit = (e for e in self.others if e.is_online and not e.is_leaving and not e.is_promoted)
        return next(fit, None)


def read_view(request: Request) -> View:
    """Nothing is certain if the cluster does not answer."""
    text = _run("crm_mon", "--output-as=xml", "--exclude=fencing")
    return parse_view(parse(text, "crm_mon's output"), request) if text and request.node else View()


def parse_view(root: Element, request: Request) -> View:
    nodes = {node.get("name"): node for node in root.iterfind("nodes/node")}
    notes = {
        node.get("name"): each.get("value", "")
        for node in root.iterfind("node_attributes/node")
        for each in node.iterfind("attribute")
        if each.get("name") == _note_name(request)
    }
    others = [
        Other(
            node=name,
            is_online=_has(nodes[name], "online") and not _has(nodes[name], "unclean"),
            is_leaving=_has(nodes[name], "standby", "shutdown")
            or _has(instance, "failed")
            or instance.get("pending") not in (None, "Monitoring"),
            is_promoted=instance.get("role") in ("Promoted", "Master"),
            note=notes.get(name, ""),
        )
        for instance in root.iterfind("resources//resource")
        if instance.get("id", "").partition(":")[0] == request.resource
        for node in instance.iterfind("node")
        if (name := node.get("name", "")) != request.node
    ]
    is_certain = (
        attribute(root, "summary/current_dc", "with_quorum") == "true"
        and attribute(root, "summary/cluster_options", "stonith-enabled") == "true"
        and not any(_has(node, "unclean", "pending") for node in nodes.values())
    )
    return View(is_certain, tuple(others))


def set_score(request: Request, score: str | None) -> None:
    change = "--delete" if score is None else f"--update={score}"
    _run("crm_attribute", f"--promotion={request.resource}", "--lifetime=reboot", change)


def set_note(request: Request, note: str) -> None:
    _run("attrd_updater", f"--name={_note_name(request)}", f"--update={note}")


def _note_name(request: Request) -> str:
    return f"specvm-{request.resource}"


def _has(element: Element, *flags: str) -> bool:
    return any(element.get(flag) == "true" for flag in flags)


def _run(*command: str) -> str | None:
    """A failure must not fail the action: that would end a guest. The next monitor tries again."""
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=_TOOL_TIMEOUT, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        _log.warning("%s: %s", command[0], error)
        return None
    if done.returncode:
        _log.warning("%s exited with %d: %s", command[0], done.returncode, done.stderr.strip())
        return None
    return done.stdout
