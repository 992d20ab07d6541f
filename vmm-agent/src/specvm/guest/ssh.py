# SPDX-License-Identifier: GPL-2.0-or-later
"""Commands through ssh, for a guest whose agent cannot run them.

The connection is made before the speculation, so that a rule can name just its flow. A command
gets a session of its own, and its words follow once that session has answered and nothing has
rolled back. A later rollback takes the session with it, and resets the connection.
"""

import os
import re
import secrets
import shlex
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from ipaddress import ip_address
from typing import Self

from specvm.errors import GuestError
from specvm.guest import reboot
from specvm.guest.command import Completed, Listener, Outputs, check_command
from specvm.guest.lookout import (
    LONGEST_PAUSE,
    RUNNING,
    Guard,
    Guarded,
    Lookout,
    query_status,
    run_state,
)
from specvm.guest.obstacles import why_not_running
from specvm.guest.reseed import forget_seed, reseed
from specvm.guest.session import LEAVE_REBOOT, Answer
from specvm.guest.setting import Setting
from specvm.guest.shell import complaint, new_name, sh
from specvm.guest.ssh_client import FAILED, BrokenError, Connection, destination
from specvm.guest.terminal import borrowed_terminal, terminal_words
from specvm.qemu.monitor import Monitor
from specvm.rules import Rule, to_qmp

# Far more than the neighbour requests that a rule lets out meanwhile.
_PROOF_BYTES = 8 << 10
_AS_ROOT = '[ "$(id -u)" = 0 ] || set -- sudo -n -- "$@"; exec "$@"'
_STORE = 'umask 077; set -C; cat >"$1"'
_FLOWS = 'cat /proc/net/tcp /proc/net/tcp6 2>/dev/null | grep ":$1 "'


def _as_root(words: Sequence[str]) -> list[str]:
    return sh(_AS_ROOT, *words)


class Ssh:
    """A login to the guest, from `VM.ssh`. Its speculations must begin with `rule`."""

    rule: Rule

    def __init__(
        self, monitor: Monitor, guarded: Guarded, address: str, options: Sequence[str]
    ) -> None:
        self._monitor, self._guarded, self._address = monitor, guarded, address
        self._target, self._options = destination(address), options
        if problem := why_not_running(query_status(monitor), run_state(monitor)):
            raise GuestError(f"{monitor.name}: {problem}")
        lookout = Lookout(monitor)
        try:
            self._connect(lookout)
            # Inside a speculation, this connection may be held.
            self._first_way_in = self._way_in(lookout)
        except BrokenError as error:
            raise lookout.error(
                f"cannot log in at {address}: {error}",
                "See that plain ssh can, and that no open speculation holds its packets",
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def ping(self) -> None:
        """Outside a speculation, the reply passes the gate as any other output does."""
        lookout = Lookout(self._monitor)
        with self._naming_breaks(lookout):
            self._ask(lookout, ["true"])

    def run(
        self,
        command: Sequence[str],
        *,
        input: bytes | None = None,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        timeout: float | None = None,
        cancel: threading.Event | None = None,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
    ) -> Completed:
        """As `VM.run`, but by default as the user who has logged in, and in that user's home."""
        setting = Setting(cwd, env, user)
        check_command(command, input, setting)
        with Outputs(on_stdout, on_stderr) as outputs, self._call(timeout, cancel) as guard:
            words = self._prepare(guard, setting, setting.apply(command))
            status = self._connection.run(
                words,
                input,
                guard.watch,
                outputs.out.add,
                outputs.err.add,
                on_start=lambda: setattr(guard, "when", RUNNING),
            )
            return outputs.completed(self._confirm(guard, status))

    def terminal(
        self,
        command: Sequence[str] = (),
        *,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        cancel: threading.Event | None = None,
    ) -> int:
        """As `VM.terminal`."""
        setting = Setting(cwd, env, user)
        words = terminal_words(command, setting)
        with self._call(None, cancel) as guard:
            # This session's input is the user's. So its words wait in a file, which a rollback
            # would remove.
            path = f"/tmp/{new_name()}"
            script = f'rm "$0" || exit; exec {shlex.join(self._prepare(guard, setting, words))}'
            if (stored := self._ask(guard, sh(_STORE, path), script.encode())).status:
                cause = f"the guest could not write {path} ({complaint(stored.err)})"
                raise guard.error(cause, "Make room there")
            guard.when = RUNNING
            with borrowed_terminal():
                status = self._connection.attach(path, guard.watch)
            return self._confirm(guard, status)

    def reboot(self, *, cancel: threading.Event | None = None) -> None:
        """As `VM.reboot`. It logs in again, and gives the speculations the new `rule`."""
        with self._call(None, cancel) as guard:
            guard.when = reboot.NOT_BEGUN
            boot = reboot.parse_boot(guard, self._ask(guard, reboot.ASK_BOOT).out)
            way_in = self._way_in(guard)
            guard.when = reboot.REBOOTING
            forget_seed(self._monitor)
            with suppress(BrokenError):
                # The shutdown may end it with a signal.
                if 0 < (end := self._ask(guard, _as_root(sh(reboot.REBOOT)))).status < 128:
                    raise reboot.refusal(guard, end.err)
            since = time.monotonic()
            while True:
                try:
                    if self._ask(guard, _as_root(sh(reboot.IS_UP, boot))).status == 0:
                        return
                except BrokenError:
                    with suppress(BrokenError):
                        self._reconnect(guard, way_in)
                guard.require_patience(since, "the guest")
                time.sleep(LONGEST_PAUSE)

    def _connect(self, lookout: Lookout) -> None:
        self._connection = Connection(self._target, self._options, lookout.watch)
        self._proven_in = 0  # the id of a speculation
        try:
            host, port, _, guest_port = self._connection.ends
            address = ip_address(host.partition("%")[0])
            host = str(getattr(address, "ipv4_mapped", None) or address)
            self.rule = Rule("allow", None, host, int(port), int(guest_port), "tcp")
        except ValueError:
            self.close()
            cause = f"the server at {self._address} does not set SSH_CONNECTION"
            raise lookout.error(cause, "Use OpenSSH or dropbear there") from None

    @contextmanager
    def _naming_breaks(self, lookout: Lookout) -> Iterator[None]:
        try:
            yield
        except BrokenError:
            lookout.explain_silence()
            raise lookout.error(
                f"the connection to {self._address} ended",
                f"See whether the guest hangs or has lost its network. {LEAVE_REBOOT}",
            ) from None

    @contextmanager
    def _call(self, timeout: float | None, cancel: threading.Event | None) -> Iterator[Guard]:
        with self._guarded(timeout, cancel) as guard, self._naming_breaks(guard):
            for id in guard.inside:
                if not any(map(self._is_ours, guard.before.policy.rules.get(id, ()))):
                    cause = f"speculation {id} holds the connection to {self._address}"
                    raise guard.error(cause, "Begin it with the login's rule")
            if guard.inside and max(guard.inside) != self._proven_in:
                if guard.before.replication.state in ("syncing", "protected"):
                    # With a standby, only a connection from inside the speculation runs ahead.
                    self._reconnect(guard, self._first_way_in)
                else:
                    self._prove(guard)
            yield guard

    def _is_ours(self, rule: Rule) -> bool:
        ours = self.rule
        return (rule.action, rule.port, rule.guest_port) == ("allow", ours.port, ours.guest_port)

    def _other_rules(self, guard: Guard) -> dict[int, list[Rule]]:
        rules = guard.look().policy.rules
        return {id: [r for r in rules.get(id, ()) if not self._is_ours(r)] for id in guard.inside}

    @contextmanager
    def _only(self, guard: Guard, rules: Sequence[Rule]) -> Iterator[None]:
        """Give the speculations just these rules. Then they get theirs back, with our latest."""

        def set_rules(id: int, rules: Sequence[Rule]) -> None:
            self._monitor.execute("speculation-set-rules", {"id": id, "rules": to_qmp(rules)})

        others = self._other_rules(guard)
        try:
            for id in others:
                set_rules(id, rules)
            yield
        finally:
            for id in others.keys() & {each.id for each in guard.look().open}:
                set_rules(id, [self.rule, *others[id]])

    def _prove(self, guard: Guard) -> None:
        """On any other machine, a command would run for good."""
        with self._only(guard, [self.rule]):
            before = guard.look().policy.allowed_bytes
            self._ask(guard, ["cat"], secrets.token_bytes(_PROOF_BYTES))
            if guard.inside and guard.look().policy.allowed_bytes - before < _PROOF_BYTES:
                cause = f"ssh to {self._address} does not end in this VM"
                raise guard.error(cause, "Give the guest's own address")
        self._proven_in = max(guard.inside, default=0)

    def _way_in(self, lookout: Lookout) -> list[Rule]:
        """Rules for a new connection, whose port is not known yet, but for none of today's."""
        port = f"{self.rule.guest_port:04X}"
        flows = self._ask(lookout, sh(_FLOWS, port)).out.decode(errors="replace")
        taken = {int(each, 16) for each in re.findall(rf":{port} \w+:([0-9A-F]{{4}}) ", flows)}
        held = [replace(self.rule, action="defer", port=p) for p in taken - {0, self.rule.port}]
        return [*held, replace(self.rule, port=None)]

    def _reconnect(self, guard: Guard, way_in: Sequence[Rule]) -> None:
        self.close()
        with self._only(guard, way_in):
            self._connect(guard)
        self._prove(guard)

    def _prepare(self, guard: Guard, setting: Setting, words: Sequence[str]) -> Sequence[str]:
        """The words to send, once the guest is fit to run them."""

        def system() -> dict[str, object]:
            name, _, machine = self._ask(guard, ["uname", "-sm"]).out.strip().partition(b" ")
            return {"machine": machine.decode(errors="replace")} if name == b"Linux" else {}

        def as_root(words: Sequence[str], input: bytes | None) -> int:
            return self._ask(guard, _as_root(words), input).status

        def as_login(words: Sequence[str], input: bytes | None) -> int:
            return self._ask(guard, words, input).status

        reseed(guard, system, as_root, "the login, as root or by sudo without a password,")
        if setting.user and as_root(["true"], None):
            raise guard.error("the login cannot change users", "Log in as root, or allow it sudo")
        setting.check(guard, as_root if setting.user else as_login)
        return _as_root(words) if setting.user else words

    def _confirm(self, guard: Guard, status: int) -> int:
        """The command's status, unless it is that of an ssh that failed or was killed."""
        if status < 0:
            raise BrokenError
        if status == FAILED:
            self._ask(guard, ["true"])
        guard.look()
        return status

    def _ask(self, lookout: Lookout, words: Sequence[str], input: bytes | None = None) -> Answer:
        outputs = Outputs(None, None)
        done = outputs.completed(
            self._connection.run(words, input, lookout.watch, outputs.out.add, outputs.err.add)
        )
        if not 0 <= done.returncode < FAILED:
            raise BrokenError
        return Answer(done.returncode, done.stdout, done.stderr)
