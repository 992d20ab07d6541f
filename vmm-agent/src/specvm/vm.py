# SPDX-License-Identifier: GPL-2.0-or-later
"""A running VM and its speculations."""

from __future__ import annotations

import os
import shlex
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from specvm.errors import Error, GuestError, MonitorError
from specvm.qemu.monitor import Event, Monitor, SocketMonitor
from specvm.rules import Rule, to_qmp
from specvm.status import Status, parse_status

# Each job's package is imported by the methods that need it, so that a command starts quickly.
if TYPE_CHECKING:
    from specvm import verify as verification
    from specvm.guest.command import Completed, Listener
    from specvm.guest.files import Files
    from specvm.guest.lookout import Guard
    from specvm.guest.ssh import Ssh
    from specvm.history.forks import Nursery
    from specvm.history.types import History, Raced, Rewound
    from specvm.predict.controller import Controller
    from specvm.predict.resolver import Resolver
    from specvm.protection.types import Protection, Switchover
    from specvm.replication.session import OnLoss, Progress

Input = Literal["replay", "drop"]

DEFAULT_PATIENCE = 180

_SHORTEST_DEADLINE = 0.001
_LONGEST_DEADLINE = 7 * 24 * 3600


def check_deadline(seconds: float) -> float:
    if not _SHORTEST_DEADLINE <= seconds <= _LONGEST_DEADLINE:
        raise ValueError(f"a deadline must be from 1 ms to 7 days, not {seconds:g} s")
    return seconds


def connect(domain: str | os.PathLike[str], *, uri: str | None = None, timeout: float = 60) -> VM:
    """Connect to a running libvirt domain, or to the QMP socket at a path.

    A string with a slash is a path, since a domain's name cannot have one. `uri` is the
    libvirt host, by default virsh's. A command may take `timeout` seconds.
    """
    if isinstance(domain, str) and "/" not in domain:
        from specvm.virt.monitor import LibvirtMonitor

        return VM(LibvirtMonitor(domain, uri, timeout))
    return VM(SocketMonitor(os.fspath(domain), timeout))


class VM:
    """A connection to one VM, from `connect`. Use it from one thread at a time."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        # Seconds that the guest may take to come back from a reboot or a restart of its agent.
        self.patience: float = DEFAULT_PATIENCE
        # Ids of the `speculate` blocks under way whose speculations are still to decide.
        self._undecided: set[int] = set()
        # Ids of all that it has begun, until the caller ends them or hears of their end.
        self._believed_open: set[int] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def name(self) -> str:
        """The domain's name or the socket's path, as given."""
        return self._monitor.name

    def close(self) -> None:
        """Disconnect. Open speculations stay open until their deadlines."""
        if "_nursery" in vars(self):
            self._nursery.close()
        self._monitor.close()

    def begin(self, *, deadline: float | None = None, rules: Iterable[Rule] = ()) -> Speculation:
        """Take a checkpoint and hold output from now on.

        The speculation fails by itself after `deadline` seconds, 10 minutes by default. The
        first of its `rules` that matches a piece of output says what becomes of that.
        """
        arguments: dict[str, object] = {}
        if deadline is not None:
            arguments["deadline-ms"] = round(check_deadline(deadline) * 1000)
        if listed := to_qmp(rules):
            arguments["rules"] = listed
        id = self.qmp("speculation-begin", arguments or None)["id"]
        self._believed_open.add(id)
        return Speculation(self, id)

    def set_rules(self, id: int, rules: Iterable[Rule]) -> None:
        """Replace the rules of an open speculation. Held output that they allow leaves now."""
        self.qmp("speculation-set-rules", {"id": id, "rules": to_qmp(rules)})

    def commit(self, id: int) -> None:
        """Keep what a speculation did. Its output leaves once no earlier one is open."""
        self._believed_open.discard(id)
        self.qmp("speculation-commit", {"id": id})
        self._undecided.discard(id)

    def fail(self, id: int, *, input: Input = "replay") -> None:
        """Roll back to where a speculation began, undoing all later ones too."""
        self._believed_open = {each for each in self._believed_open if each < id}
        self.qmp("speculation-fail", {"id": id, "input": input})
        self._undecided = {each for each in self._undecided if each < id}

    @contextmanager
    def speculate(
        self, *, deadline: float | None = None, rules: Iterable[Rule] = ()
    ) -> Iterator[Speculation]:
        """Begin, then commit at the end of the block, or fail if the block raises.

        The block may also commit or fail by itself.
        """
        attempt = self.begin(deadline=deadline, rules=rules)
        self._undecided.add(attempt.id)
        try:
            yield attempt
        except BaseException as exception:
            try:
                if attempt.id in self._undecided:
                    attempt.fail()
            except Error as error:
                exception.add_note(f"Could not fail speculation {attempt.id}: {error}")
            raise
        else:
            if attempt.id in self._undecided:
                attempt.commit()
        finally:
            self._undecided.discard(attempt.id)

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
        """Run a command in the guest through qemu-guest-agent, at most once.

        It runs inside the speculations that this connection has begun, or not at all. `env`
        adds to its environment. The listeners get its output as it comes. A rollback,
        `timeout` and `cancel` raise `GuestError`, which has the output so far; only the
        first of these ends the command. It outlasts a restart of the agent.
        """
        from specvm.guest.command import Command, Outputs, check_command
        from specvm.guest.setting import Setting

        setting = Setting(cwd, env, user)
        check_command(command, input, setting)
        with Outputs(on_stdout, on_stderr) as outputs, self._guarded(timeout, cancel) as guard:
            return Command(guard, outputs).run(command, input, setting)

    def terminal(
        self,
        command: Sequence[str] = (),
        *,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        cancel: threading.Event | None = None,
    ) -> int:
        """As `run`, on a terminal in the guest that is joined to this process's own.

        The default command is the user's login shell. Returns its status, as a shell gives it.
        """
        from specvm.guest.setting import Setting
        from specvm.guest.terminal import Terminal, terminal_words

        setting = Setting(cwd, env, user)
        words = terminal_words(command, setting)
        with self._guarded(None, cancel) as guard:
            return Terminal(guard).run(words, setting)

    def reboot(self, *, cancel: threading.Event | None = None) -> None:
        """Reboot a Linux guest inside this connection's speculations, and wait until it is up."""
        from specvm.guest.reboot import Reboot

        with self._guarded(None, cancel) as guard:
            Reboot(guard).run()

    @property
    def files(self) -> Files:
        """Copies files and folders in and out, through qemu-guest-agent."""
        from specvm.guest.files import Files

        return Files(self._guarded)

    def ssh(self, address: str, *, options: Sequence[str] = ()) -> Ssh:
        """Log in at [USER@]HOST[:PORT], for a guest whose agent cannot run commands.

        Call it before the speculation begins, and give that the result's `rule`. Each of the
        `options` is one for ssh's -o.
        """
        from specvm.guest.ssh import Ssh

        return Ssh(self._monitor, self._guarded, address, options)

    @contextmanager
    def _guarded(self, timeout: float | None, cancel: threading.Event | None) -> Iterator[Guard]:
        from specvm.guest.lookout import Guard

        inside = self._undecided | self._believed_open
        try:
            yield Guard(self._monitor, inside, timeout, cancel, self.patience)
        except GuestError:
            if self._believed_open:
                self._believed_open &= {each.id for each in self.status().open}
            raise

    def check_agent(self) -> None:
        """Ping the guest's agent. Raises `GuestError` unless `run` can work in a speculation.

        With none open, the reply waits at the gate for the disks and the standby.
        """
        from specvm.guest.conversation import ping

        ping(self._monitor)

    def keep(self, name: str | None = None, *, note: str = "") -> str:
        """Keep a restore point, and return its name once it is durable. The guest runs on."""
        from specvm.history import points

        return points.keep(self._monitor, name, note)

    def keep_every(
        self, interval: float | None, *, count: int | None = None, age: float | None = None
    ) -> None:
        """Have QEMU keep a point every `interval` seconds, also after a restart; None ends that.

        Up to `count` of them stay, for up to `age` seconds; by default, the last 60.
        """
        from specvm.history import points

        points.keep_every(self._monitor, interval, count, age)

    def history(self) -> History:
        """The restore points, and the space that they take."""
        from specvm.history import points

        return points.history(self._monitor)

    def forget(self, name: str) -> None:
        """Remove a restore point."""
        from specvm.history import points

        points.forget(self._monitor, points.check_name(name))

    def forget_all(self) -> None:
        """Remove all restore points, with their files and schedule."""
        from specvm.history import points

        points.forget(self._monitor, None)

    def forget_undo(self) -> None:
        """After a change that has no point before it: `undo` refuses, in place of going further."""
        from specvm.history import points

        points.forget_undo(self._monitor)

    def rewind(self, name: str) -> Rewound:
        """Keep the present as a point, and go to another. The world's connections are reset."""
        from specvm.history import points

        return points.rewind(self._monitor, points.check_name(name))

    def undo(self) -> Rewound:
        """Rewind to before the last try, race or rewind. A second undo takes the first back."""
        from specvm.history import points

        return points.rewind(self._monitor, None)

    def export(
        self,
        point: str,
        path: str | os.PathLike[str],
        *,
        disk: str | None = None,
        passphrase: bytes | None = None,
        plain_text: bool = False,
    ) -> None:
        """Write one disk of a point to a new qcow2 image.

        The copy of an encrypted disk needs a `passphrase` of its own, or `plain_text`.
        """
        from specvm.history.export import export

        export(self._monitor, point, Path(path), disk, passphrase, plain_text)

    def serve(
        self, point: str, socket: str | os.PathLike[str]
    ) -> AbstractContextManager[dict[str, str]]:
        """Serve a point's disks read-only over NBD, for a `with` block that gets their URIs."""
        from specvm.history.export import serve

        return serve(self._monitor, point, Path(socket))

    @cached_property
    def _nursery(self) -> Nursery:
        from specvm.history.forks import Nursery

        return Nursery(self._monitor)

    def prepare_forks(self, count: int) -> None:
        """Start QEMUs ahead for this connection's next forks without a network."""
        self._nursery.prepare(count)

    def forks(
        self, count: int, point: str | None = None, *, network: bool | str = False
    ) -> list[VM]:
        """Start copies of the VM as it is, or was at `point`. They run until `specvm.stop`.

        With `network`, each has a user network of its own, or joins libvirt's of that name.
        """
        with self._nursery.forks(count, "fork", network, name=point) as started:
            return [VM(each.monitor) for each in started]

    def fork(self, point: str | None = None, *, network: bool | str = False) -> VM:
        """One of `forks`."""
        return self.forks(1, point, network=network)[0]

    @contextmanager
    def forked(self, point: str | None = None, *, network: bool | str = False) -> Iterator[VM]:
        """A fork that is removed at the end of the block."""
        with self._nursery.forks(1, "fork", network, name=point) as (started,):
            yield VM(started.monitor)
            started.end()

    @contextmanager
    def racing(self, count: int, *, deadline: float | None = None) -> Iterator[Race]:
        """Forks of which one may become this VM, whose output is held until the block ends."""
        from specvm.history.race import naming_deadline

        self._nursery.prepare(count)
        with (
            naming_deadline(self._monitor, deadline),
            self.speculate(deadline=deadline) as speculation,
            self._nursery.forks(count, "race", speculation=speculation.id) as started,
        ):
            yield Race(self, speculation.id, [VM(each.monitor) for each in started])
            for each in started:
                each.end()

    def race(
        self,
        commands: Sequence[Sequence[str]],
        *,
        pick: Callable[[Sequence[Completed | Error]], int | None] | None = None,
        deadline: float | None = None,
        cancel: threading.Event | None = None,
        keep: bool = True,
        **options: Any,
    ) -> Raced:
        """Run each command in a fork. The first that succeeds becomes this VM.

        Or wait for all, and let `pick` choose an index. `options` are those of `run`.
        Unless `keep` is false, `undo` goes back to before the race.
        """
        from specvm.history.race import check_pick, run_all
        from specvm.history.types import Raced

        def run(fork: VM, command: Sequence[str], is_over: threading.Event) -> Completed:
            return fork.run(command, cancel=is_over, **options)

        with self.racing(len(commands), deadline=deadline) as race:
            tasks = [partial(run, *each) for each in zip(race.forks, commands, strict=True)]
            winner, results = run_all(tasks, lambda done: not (pick or done.returncode), cancel)
            if cancel and cancel.is_set():
                winner = None
            elif pick:
                winner = check_pick(pick(results), results)
            if winner is not None:
                race.adopt(winner, keep=keep, note=shlex.join(commands[winner]))
        return Raced(winner, tuple(results))

    def resolve(
        self,
        resolvers: Mapping[str, Resolver],
        *,
        ask_ahead: Collection[str] = (),
        predict: bool = True,
        deadline: float | None = None,
        max_rate: int | None = None,
        exempt: Collection[str] = (),
    ) -> Controller:
        """Answer the guest's questions until the result is closed. It outlasts this connection.

        The resolvers named in `ask_ahead` also ask questions that may stem from a wrong
        prediction, which their servers then see. An answer may take `deadline` seconds.
        Of the VM's allowed channels, only those in `exempt` bypass a prediction.
        """
        from specvm.predict.controller import Controller

        return Controller(self._monitor, resolvers, ask_ahead, predict, deadline, max_rate, exempt)

    def verify(
        self,
        verifiers: Sequence[verification.Verifier],
        *,
        on_incident: Callable[[verification.Incident], object] | None = None,
        **settings: Any,
    ) -> verification.Controller:
        """Start workers, and hold all that the VM does from now on until they have checked it.

        Enter the result in a `with` block, or call its `run`; neither uses this connection.
        `settings` are the fields of `specvm.verify.Settings`.
        """
        from specvm import verify

        return verify.Controller(self._monitor, verifiers, verify.Settings(**settings), on_incident)

    def unverify(self, *, input: Input = "replay") -> None:
        """Roll back to the last clean interval, and let the VM run on without verifiers."""
        self.qmp("speculation-unverify", {"input": input})

    def standby(
        self,
        uri: str,
        *,
        tls_key_file: str | os.PathLike[str] | None = None,
        tls_creds: str | None = None,
        tls_authz: str | None = None,
        plain_text: bool = False,
    ) -> str:
        """Listen for a primary, whose first sync overwrites the disks. Needs -incoming defer.

        An address on a network needs TLS, or `plain_text`. A `tls_key_file` that does not exist
        gets a new key, which the primary needs too. Returns `uri`, with a port of 0 filled in.
        """
        from specvm.replication import session
        from specvm.replication.key_file import standby_key

        with standby_key(tls_key_file) as key:
            return session.listen(
                self._monitor,
                uri,
                tls_key=key,
                tls_creds=tls_creds,
                tls_authz=tls_authz,
                plain_text=plain_text or None,
            )

    def replicate(
        self,
        uri: str,
        *,
        on_loss: OnLoss = "continue",
        link_timeout: float | None = None,
        arbiter: str | None = None,
        tls_key_file: str | os.PathLike[str] | None = None,
        tls_creds: str | None = None,
        tls_hostname: str | None = None,
        plain_text: bool = False,
        asynchronous: bool = False,
        max_bandwidth: int | None = None,
        progress: Progress = None,
    ) -> None:
        """Sync the standby that listens at `uri`, and return once the VM is protected.

        An address on a network needs TLS, as with the standby's `tls_key_file`, or `plain_text`.
        Neither side will claim anywhere but at `arbiter`, by default that of this VM's
        supervisor. If this is interrupted, the sync goes on; `unprotect` ends it. `protect`
        explains the rest.
        """
        from specvm.arbiter import open_arbiter
        from specvm.replication import session
        from specvm.replication.key_file import read_key

        tls = {
            "tls_key": None if tls_key_file is None else read_key(tls_key_file),
            "tls_creds": tls_creds,
            "tls_hostname": tls_hostname,
            "plain_text": plain_text or None,
        }
        chosen = None if arbiter is None else open_arbiter(arbiter)
        session.start(
            self._monitor,
            uri,
            on_loss,
            link_timeout,
            chosen,
            asynchronous=asynchronous,
            max_bandwidth=max_bandwidth,
            **tls,
        )
        session.await_protection(self._monitor, progress)

    def protect(
        self,
        to: str | None = None,
        *,
        arbiter: str | None = None,
        on_loss: OnLoss | None = None,
        link_timeout: float | None = None,
        address: str | None = None,
        pool: str | None = None,
        own_uri: str | None = None,
        renew: bool | None = None,
        asynchronous: bool | None = None,
        max_bandwidth: int | None = None,
        progress: Progress = None,
    ) -> Protection:
        """Give a libvirt domain a standby on the host with the URI `to`, and supervise both.

        `address` is the standby's HOST[:PORT] for the link, `pool` the storage pool for its
        volumes, and `own_uri` its way back to this host. With `renew`, the supervisors protect
        it again whenever it runs alone. An `asynchronous` standby holds no output, and trails the
        VM by some seconds. A sync sends at most `max_bandwidth` bytes a second, unless that is 0.
        What is not given stays as it was the last time. After an error, nothing is left of the
        attempt.
        """
        from specvm.protection import verbs as protection
        from specvm.protection.types import ProtectOptions

        options = ProtectOptions(
            to,
            arbiter,
            on_loss,
            link_timeout,
            address,
            pool,
            own_uri,
            renew=renew,
            asynchronous=asynchronous,
            max_bandwidth=max_bandwidth,
        )
        return protection.protect(self._monitor, options, progress)

    def unprotect(
        self,
        *,
        arbiter: str | None = None,
        peer: VM | str | None = None,
        force: bool = False,
        keep_standby: bool = False,
    ) -> tuple[str, ...]:
        """Go on without the standby: end replication, or let a VM that waits go on.

        If the standby may have taken over, the `arbiter` or the `peer` itself is asked
        first. With neither, the caller vouches that it has not, and never will. For a VM that
        has an arbiter, that takes `force`.

        A domain that `protect` has set up knows whom to ask, and only `force` vouches; `peer`
        is then a libvirt URI. Its standby is deleted, and remarks tell of what is left.
        """
        from specvm.protection import verbs as protection

        if arbiter is not None and peer is not None:
            raise ValueError("ask an arbiter or the peer, not both")
        other = peer._monitor if isinstance(peer, VM) else peer
        return protection.unprotect(self._monitor, arbiter, other, force=force, keep=keep_standby)

    def takeover(self, *, arbiter: str | None = None, force: bool = False) -> tuple[str, ...]:
        """Run this standby from its last whole epoch, after winning at the `arbiter`.

        A domain that `protect` has set up asks its own arbiter, or else the primary's host.
        With no arbiter, a primary that has not ended must consent, or `force` vouch for it.
        A remark tells if the old primary could not be ended.
        """
        from specvm.protection import verbs as protection

        return protection.takeover(self._monitor, arbiter, force=force)

    def switchover(
        self,
        peer: VM | str | None = None,
        *,
        arbiter: str | None = None,
        protect: bool = True,
        progress: Progress = None,
    ) -> Switchover:
        """Move the guest to its standby `peer`, losing nothing, and end the old primary.

        A domain that `protect` has set up knows its peer and arbiter, and is protected
        again in the other direction unless `protect` is false.
        """
        from specvm.protection import verbs as protection

        other = peer._monitor if isinstance(peer, VM) else peer
        return protection.switchover(self._monitor, arbiter, other, back=protect, progress=progress)

    def supervise(self, arbiter: str) -> None:
        """Fail over automatically, on either side, until QEMU exits.

        If the other side wins, this ends QEMU and raises `SupersededError`.
        """
        from specvm.arbiter import open_arbiter
        from specvm.replication.supervisor import Supervisor

        Supervisor(self._monitor, open_arbiter(arbiter)).run()

    def status(self) -> Status:
        """What is open, what is held and why, and what it has cost."""
        return query_status(self)[1]

    def next_event(self, timeout: float | None = None) -> Event | None:
        """The oldest unread QMP event, or None if none comes in `timeout` seconds."""
        event = self._monitor.next_event(timeout)
        if event and event.name in ("SPECULATION_COMMITTED", "SPECULATION_FAILED"):
            self._believed_open.discard(event.data["id"])
        return event

    def qmp(self, command: str, arguments: Mapping[str, object] | None = None) -> Any:
        """Run any QMP command, and return its result."""
        return self._monitor.execute(command, arguments)


def query_status(vm: VM) -> tuple[dict[str, Any], Status]:
    """The reply to query-speculation, with what only libvirt knows: as JSON, and parsed."""
    reply = vm.qmp("query-speculation")
    status = parse_status(reply)
    if (domain := getattr(vm._monitor, "domain", None)) is None:
        return reply, status
    from specvm.protection.coverage import read_coverage
    from specvm.virt.connection import explained

    with explained(vm.name, kind=MonitorError):
        found = read_coverage(domain, status.replication)
    return reply | (found.as_json() if found else {}), replace(status, protection=found)


class Speculation:
    """One speculation, from `VM.begin` or `VM.speculate`."""

    def __init__(self, vm: VM, id: int) -> None:
        self.id = id
        self._vm = vm

    def __repr__(self) -> str:
        return f"<Speculation {self.id}>"

    def set_rules(self, rules: Iterable[Rule]) -> None:
        self._vm.set_rules(self.id, rules)

    def commit(self) -> None:
        self._vm.commit(self.id)

    def keep_beginning(self, note: str = "") -> Callable[..., str]:
        """Start to keep the state in which it began, for `VM.undo`. Call this before `commit`.

        Returns a function that waits until the point is durable, and gives its name. It may
        be given another, to call meanwhile.
        """
        from specvm.history import points

        return points.start_keeping_before(self._vm._monitor, self.id, note)

    def fail(self, *, input: Input = "replay") -> None:
        self._vm.fail(self.id, input=input)


class Race:
    """The running `forks` of `VM.racing`."""

    def __init__(self, vm: VM, speculation: int, forks: Sequence[VM]) -> None:
        self.forks = tuple(forks)
        self._vm = vm
        self._speculation = speculation

    def adopt(self, index: int, *, keep: bool = True, note: str = "") -> None:
        """Let the VM go on as that fork, which ends them all. Its clients' input is replayed."""
        from specvm.history.race import adopt

        vm, winner = self._vm, self.forks[index]
        adopt(vm._monitor, self._speculation, winner._monitor, note if keep else None)
        vm._undecided.discard(self._speculation)
        vm._believed_open.discard(self._speculation)
