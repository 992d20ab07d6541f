# SPDX-License-Identifier: GPL-2.0-or-later
"""The program that Pacemaker runs: an action's name in, an OCF status out."""

import logging
import os
import sys
import syslog
import time
from pathlib import Path

from specvm.errors import Error
from specvm.pacemaker import job
from specvm.pacemaker.request import Code, RefusalError, Request, parse_request

_log = logging.getLogger("specvm")

_ACTIONS = ("start", "stop", "monitor", "promote", "demote", "notify", "validate-all")
# A failed action costs the guest or its standby, and libvirtd may only be restarting.
_RETRY_SHARE = 0.2
_RETRY_INTERVAL = 0.5
# Every node is probed, also one without libvirt. It would be fenced if it could not stop.
_IF_IDLE = {"monitor": Code.NOT_RUNNING, "stop": Code.SUCCESS}


class _Syslog(logging.Handler):
    """Pacemaker keeps little of an agent's output, and none of the job's."""

    def emit(self, record: logging.LogRecord) -> None:
        level = syslog.LOG_WARNING if record.levelno > logging.INFO else syslog.LOG_NOTICE
        syslog.syslog(level, record.getMessage())


def _is_idle(request: Request) -> bool:
    """Without asking libvirtd."""
    return not request.marker.exists() and not any(Path("/run/libvirt/qemu").glob("*.pid"))


def _perform(action: str, request: Request) -> Code:
    # These take most of the time, and meta-data does without.
    from specvm.pacemaker.instance import Instance
    from specvm.pacemaker.side import URI
    from specvm.virt.connection import disconnect, explained, open_connection

    while True:
        try:
            connection = open_connection(URI)
            try:
                with explained(request.domain):
                    return Code(getattr(Instance(request, connection), action)())
            finally:
                disconnect(connection)
        except (Error, OSError) as error:
            if action in _IF_IDLE and _is_idle(request):
                return _IF_IDLE[action]
            if action == "notify" or not request.has_time(_RETRY_SHARE):
                raise RefusalError(Code.FAILED, str(error)) from error
        time.sleep(_RETRY_INTERVAL)


def _run(action: str) -> Code:
    if action == "meta-data":
        sys.stdout.write(Path(__file__).with_name("meta-data.xml").read_text())
        return Code.SUCCESS
    if action not in (*_ACTIONS, job.ACTION):
        raise RefusalError(Code.UNIMPLEMENTED, f"use one of: {', '.join(_ACTIONS)}, meta-data")
    request = parse_request(os.environ)
    # Not MISCONFIGURED, which would also stop a guest that a probe has found on the other node.
    if action == "start" and not request.is_fit_clone:
        raise RefusalError(
            Code.WRONG_HERE, "make it a promotable clone with clone-max=2 and notify=true"
        )
    return Code.SUCCESS if action == "validate-all" else _perform(action, request)


def main() -> None:
    syslog.openlog("specvm-pacemaker", syslog.LOG_PID, syslog.LOG_DAEMON)
    _log.addHandler(_Syslog())
    _log.setLevel(logging.INFO)
    action = " ".join(sys.argv[1:])
    try:
        code = _run(action)
    except RefusalError as error:
        _log.warning("%s", error)
        prefix = os.environ.get("OCF_EXIT_REASON_PREFIX", "ocf-exit-reason:")
        sys.stderr.write(f"{prefix}{error}\n")
        code = error.code
    sys.exit(Code.SUCCESS if action == "notify" else code)
