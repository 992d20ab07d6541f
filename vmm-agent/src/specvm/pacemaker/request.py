# SPDX-License-Identifier: GPL-2.0-or-later
"""What Pacemaker tells an agent through its environment, and the answers that it knows."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

# A boot forgets all that is here.
STATE = Path("/run/specvm-pacemaker")

_META = "OCF_RESKEY_CRM_meta_"
_DEFAULT_TIMEOUT_MS = "60000"


class Code(IntEnum):
    SUCCESS = 0
    FAILED = 1
    WRONG_HERE = 2
    UNIMPLEMENTED = 3
    MISCONFIGURED = 6
    NOT_RUNNING = 7
    PROMOTED = 8
    FAILED_PROMOTED = 9


class RefusalError(Exception):
    """Trying again would not help."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Request:
    """`stopping` and `promoting` are the nodes for which this transition plans that."""

    resource: str
    domain: str
    node: str
    is_probe: bool
    timeout: float
    started: float
    notification: str
    stopping: frozenset[str]
    promoting: frozenset[str]
    is_fit_clone: bool

    @property
    def marker(self) -> Path:
        """It exists while the instance is started."""
        return STATE / f"{self.resource}.json"

    def has_time(self, share: float) -> bool:
        """Whether less than that share of the timeout has passed."""
        return time.monotonic() < self.started + share * self.timeout


def parse_request(environment: Mapping[str, str]) -> Request:
    def meta(name: str, default: str = "") -> str:
        return environment.get(_META + name, default)

    resource = environment.get("OCF_RESOURCE_INSTANCE", "").partition(":")[0]
    domain, timeout = environment.get("OCF_RESKEY_domain"), meta("timeout", _DEFAULT_TIMEOUT_MS)
    if not domain:
        raise RefusalError(Code.MISCONFIGURED, "name the libvirt domain, as in domain=web1")
    if not re.fullmatch(r"\w[\w.-]*", resource) or not timeout.isdecimal():
        raise RefusalError(
            Code.MISCONFIGURED, "OCF_RESOURCE_INSTANCE must be a name, and the timeout a number"
        )
    return Request(
        resource=resource,
        domain=domain,
        node=meta("on_node"),
        is_probe=meta("interval", "0") == "0",
        timeout=int(timeout) / 1000,
        started=time.monotonic(),
        notification=f"{meta('notify_type')}-{meta('notify_operation')}",
        stopping=frozenset(meta("notify_stop_uname").split()),
        promoting=frozenset(meta("notify_promote_uname").split()),
        is_fit_clone=(
            meta("notify") == "true"
            and meta("clone_max") in ("1", "2")
            and meta("promoted_max", meta("master_max")) == "1"
            and meta("globally_unique") != "true"
        ),
    )
