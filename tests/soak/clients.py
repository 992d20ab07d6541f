# SPDX-License-Identifier: GPL-2.0-or-later
"""Outsiders that use the guest at a slow pace, and tell the checker all that they see."""

import functools
import itertools
import re
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path

from lab.machines.devices import GUEST_ADDRESS
from lab.network.clients import psql
from lab.network.lan import Host
from lab.network.lines import Lines
from tests.soak.checker import Checker, Violation, history
from tests.soak.crew import Crew
from tests.soak.guest import BYSTANDER_PORT, NOTES_PORT, SECRET_PREFIX, WRITERS

# What the checker counts for each of them.
EVERYONE = (*WRITERS, "notes", "reads", "bystander", "ticks")

_PACE = 0.7
_SLOW_PACE = 2.0
_CONNECT_TIME = 10
# A guest that has rebooted resets a connection only when it hears of it.
_PROBE_INTERVAL = 5
_MOST_PROBES = 127
_DATABASE = (
    f"dbname=postgres connect_timeout={_CONNECT_TIME} keepalives_idle={_PROBE_INTERVAL} "
    f"keepalives_interval={_PROBE_INTERVAL} keepalives_count={_MOST_PROBES}"
)
_HUNG_UP = re.compile(r"^psql: error|server closed the conn|could not (receive|send) data")
_TICK = re.compile(rb"<([0-9a-f-]{36}) (\d+)>")

_BOOT = "pg_read_file('/proc/sys/kernel/random/boot_id', 0, 36)"
_BODY = "repeat(md5(writer || number), 8)"
_ADD = f"""
    WITH raised AS (UPDATE totals SET total = total + 1 WHERE writer = '{{}}'
                    RETURNING writer, total AS number)
    INSERT INTO ledger SELECT writer, number, {_BODY} FROM raised RETURNING number;"""
_READ = """
    SELECT (SELECT string_agg(writer || '=' || total, ' ') FROM totals),
           (SELECT string_agg(id::text, ' ') FROM attempts);"""
_AUDIT = f"""
    SELECT bt_index_check('ledger_pkey', true), bool_and(total =
        (SELECT count(*) FROM ledger WHERE writer = totals.writer AND body = {_BODY}))
    FROM totals;"""


class Clients:
    def __init__(self, host: Host, crew: Crew, checker: Checker) -> None:
        self._host = host
        self._crew = crew
        self._checker = checker
        self.wants_audit = False

    def start(self, tick_logs: Mapping[str, Path]) -> None:
        for name in WRITERS:
            self._keep(self._database, functools.partial(self._write, name))
        self._keep(self._database, self._read)
        self._keep(lambda: self._service(NOTES_PORT), self._take_notes)
        self._keep(lambda: self._service(BYSTANDER_PORT), self._stand_by)
        self._crew.start(lambda: self._follow_ticks(tick_logs))

    def _keep(
        self, connect: Callable[[], AbstractContextManager[Lines]], talk: Callable[[Lines], None]
    ) -> None:
        def work() -> None:
            while True:
                with suppress(OSError, EOFError), connect() as lines:
                    talk(lines)
                self._crew.sleep(_SLOW_PACE)

        self._crew.start(work)

    def _database(self) -> AbstractContextManager[Lines]:
        return psql(None, _DATABASE, self._host)

    @contextmanager
    def _service(self, port: int) -> Iterator[Lines]:
        with closing(Lines(self._host.socket())) as lines:
            lines.socket.settimeout(_CONNECT_TIME)
            lines.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
                lines.socket.setsockopt(socket.IPPROTO_TCP, option, _PROBE_INTERVAL)
            lines.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _MOST_PROBES)
            lines.socket.connect((GUEST_ADDRESS, port))
            yield lines

    def _ask(self, lines: Lines, request: str | None, form: str) -> tuple[str, ...]:
        """Waits for ever: silence is for the main thread to judge."""
        if request:
            lines.send(request)
        while (reply := lines.receive(1)) is None:
            self._crew.sleep(0)
        if _HUNG_UP.search(reply):
            history.info("%s", reply)
            raise EOFError
        if not (found := re.fullmatch(form, reply)):
            raise Violation(f"the reply to {request!r} is {reply!r}")
        return found.groups()

    def _count_up(self, name: str, lines: Lines, greet: str | None, add: str, pace: float) -> None:
        boot, total = self._ask(lines, greet, r"(.{36})\|(\d+)")
        self._checker.connected(name, boot)
        self._checker.resume(name, int(total))
        while True:
            self._checker.ask(name)
            self._checker.acknowledged(name, int(*self._ask(lines, add, r"(\d+)")))
            self._crew.sleep(pace)

    def _write(self, name: str, lines: Lines) -> None:
        greet = f"SELECT {_BOOT}, total FROM totals WHERE writer = '{name}';"
        self._count_up(name, lines, greet, _ADD.format(name), _PACE)

    def _take_notes(self, lines: Lines) -> None:
        self._count_up("notes", lines, None, "add", _SLOW_PACE)

    def _read(self, lines: Lines) -> None:
        self._checker.connected("reader", *self._ask(lines, f"SELECT {_BOOT};", "(.{36})"))
        while True:
            before = self._checker.seen()
            totals, attempts = self._ask(lines, _READ, r"([\w= ]+)\|([\d ]*)")
            for writer, total in re.findall(r"(\w+)=(\d+)", totals):
                self._checker.read(before, writer, int(total))
            self._checker.read_attempts(before, [int(id) for id in attempts.split()])
            self._checker.count("reads")
            if self.wants_audit:
                self._ask(lines, _AUDIT, r"\|t")
                self.wants_audit = False
                self._checker.count("audits")
            self._crew.sleep(_PACE)

    def _stand_by(self, lines: Lines) -> None:
        """It may be reset at any time, but its stream never has a hole or a seam."""
        for number in itertools.count(1):
            self._ask(lines, str(number), f"{number} {number}")
            self._checker.count("bystander")
            self._crew.sleep(_PACE)

    def _follow_ticks(self, logs: Mapping[str, Path]) -> None:
        read = dict.fromkeys(logs, 0)
        while True:
            for host, log in logs.items():
                with suppress(FileNotFoundError), log.open("rb") as file:
                    start = file.seek(read[host])
                    if SECRET_PREFIX.encode() in (text := file.read()):
                        raise Violation(f"a secret has left the VM on {host}")
                    for found in _TICK.finditer(text):
                        self._checker.tick(host, found[1].decode(), int(found[2]))
                        read[host] = start + found.end()
            self._crew.sleep(_PACE)
