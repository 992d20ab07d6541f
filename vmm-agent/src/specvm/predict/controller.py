# SPDX-License-Identifier: GPL-2.0-or-later
"""Takes a guest's questions to the resolvers, and their answers back.

QEMU owns the calls and their speculations, so nothing here has to outlast the process.
"""

import enum
import functools
import logging
import re
import struct
import threading
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from specvm.errors import DisconnectedError
from specvm.predict.record import Record, Score
from specvm.predict.resolver import MAX_ANSWER, RefusedError, ResolveError, Resolver
from specvm.qemu.link import Link, Message
from specvm.qemu.monitor import Monitor

MAX_RATE = 1_000_000

_HEAD = struct.Struct("<QII")
_NAME_SIZE = 32
_LONGEST_DEADLINE = 600
_LONGEST_EXPLANATION = 1000

_log = logging.getLogger(__name__)


class _Type(enum.IntEnum):
    QUESTION = 1
    RELEASE = 2
    FORGET = 3
    PREDICTION = 4
    ANSWER = 5


class _Outcome(enum.IntEnum):
    ANSWERED = 1
    NO_RESOLVER = 2
    REFUSED = 3
    FAILED = 4


# QuestionFlags in QEMU's predict/controller.h
_HELD, _UNVERIFIED, _UNSYNCED, _EXACT = 1, 2, 4, 8


@dataclass
class _Service:
    name: str
    resolver: Resolver
    asks_ahead: bool
    workers: ThreadPoolExecutor
    record: Record


@dataclass
class _Question:
    serial: int
    service: _Service
    data: bytes
    is_exact: bool
    was_offered: bool = False  # to the resolver's `predict`
    was_started: bool = False
    is_forgotten: bool = False
    is_scored: bool = False
    prediction: bytes | None = None


def _frozen(data: bytes) -> bytes:
    return data if isinstance(data, bytes) else memoryview(data).tobytes()


def check_answer_deadline(seconds: float) -> float:
    if not 0.001 <= seconds <= _LONGEST_DEADLINE:
        raise ValueError(f"an answer's deadline must be from 1 ms to 10 minutes, not {seconds:g} s")
    return seconds


def check_resolvers(resolvers: Mapping[str, Resolver], ask_ahead: Collection[str]) -> None:
    for name in resolvers:
        if not re.fullmatch(r"[!-~]{1,31}", name):
            raise ValueError(f"{name!r} is no resolver's name: 1 to 31 ASCII characters, no space")
    for name in ask_ahead:
        if name not in resolvers:
            raise ValueError(f"no resolver '{name}' to ask ahead. There is {', '.join(resolvers)}")
        if not resolvers[name].only_reads:
            raise ValueError(
                f"resolver '{name}' cannot ask ahead: its class does not say that it only reads"
            )


class Controller:
    """Answers a VM's questions in threads of its own, from `VM.resolve` until `close`."""

    def __init__(
        self,
        monitor: Monitor,
        resolvers: Mapping[str, Resolver],
        ask_ahead: Collection[str],
        predict: bool,
        deadline: float | None,
        max_rate: int | None,
        exempt: Collection[str],
    ) -> None:
        check_resolvers(resolvers, ask_ahead)
        arguments: dict[str, object] = {"exempt": list(exempt)}
        if max_rate is not None:
            arguments["max-rate"] = max_rate
        if deadline is not None:
            arguments["deadline-ms"] = round(check_answer_deadline(deadline) * 1000)
        self._services = {
            name: _Service(
                name, each, name in ask_ahead, ThreadPoolExecutor(each.concurrency, name), Record()
            )
            for name, each in resolvers.items()
        }
        self._may_predict = predict
        self._questions: dict[int, _Question] = {}
        self._lock = threading.Lock()  # for records, and a question's one prediction
        self._link = Link.open(monitor, "speculation-resolve", arguments)
        self._is_closed = False
        self._ended: Future[None] = Future()
        self._thread = threading.Thread(target=self._serve, name="specvm-questions", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def scores(self) -> dict[str, Score]:
        """How each resolver has predicted so far."""
        return {name: service.record.score for name, service in self._services.items()}

    def wait(self) -> None:
        """Return once QEMU has exited, or `close` has been called."""
        self._ended.result()

    def close(self) -> None:
        """Open predictions fail, and their questions wait for the next controller."""
        if self._is_closed:
            return
        self._is_closed = True
        self._link.shut_down()
        self._thread.join()
        self._link.close()
        for service in self._services.values():
            service.workers.shutdown(wait=False, cancel_futures=True)
            service.resolver.close()

    def _serve(self) -> None:
        try:
            while message := self._link.receive():
                self._take(message)
        except DisconnectedError:
            self._ended.set_result(None)
        except BaseException as error:  # noqa: BLE001 - raised again by wait()
            self._link.shut_down()
            self._ended.set_exception(error)

    def _take(self, message: Message) -> None:
        serial, flags, _ = _HEAD.unpack_from(message.payload)
        if message.type == _Type.QUESTION:
            body = message.payload[_HEAD.size :]
            self._begin(serial, flags, body[:_NAME_SIZE].rstrip(b"\0").decode(), body[_NAME_SIZE:])
        elif (question := self._questions.get(serial)) is None:
            pass  # its answer is on the way
        elif message.type == _Type.RELEASE:
            self._start(question)
        elif message.type == _Type.FORGET:
            self._forget(question, is_late=bool(flags))

    def _forget(self, question: _Question, is_late: bool) -> None:
        """One that waits for a worker stays unanswered, and so within QEMU's limits."""
        if is_late:
            self._score(question, is_right=False)
        question.is_forgotten = question.is_scored = True
        if not question.was_started:
            self._answer(question.serial, _Outcome.FAILED, b"")

    def _begin(self, serial: int, flags: int, name: str, data: bytes) -> None:
        if (service := self._services.get(name)) is None:
            known = f"it has {', '.join(self._services) or 'none'}"
            self._answer(serial, _Outcome.NO_RESOLVER, known.encode())
            return
        question = self._questions[serial] = _Question(serial, service, data, bool(flags & _EXACT))
        if not flags & _HELD or (service.asks_ahead and not flags & _UNVERIFIED):
            self._start(question)
        elif not flags & _UNSYNCED:
            self._predict(question)

    def _start(self, question: _Question) -> None:
        self._predict(question)
        if not question.was_started:
            question.was_started = True
            question.service.workers.submit(self._resolve, question)

    def _predict(self, question: _Question) -> None:
        if question.was_offered or question.is_exact or not self._may_predict:
            return
        question.was_offered = True
        try:
            if (prediction := question.service.resolver.predict(question.data)) is not None:
                self._guess(question, prediction)
        except ResolveError:
            pass  # `resolve` will tell the guest
        except Exception:  # noqa: BLE001 - the real answer can still come
            _log.exception("resolver '%s' failed to predict", question.service.name)

    def _guess(self, question: _Question, prediction: bytes) -> None:
        prediction = _frozen(prediction)
        with self._lock:
            if not question.was_offered or question.prediction is not None:
                return
            question.prediction = prediction
        if question.service.record.score.is_predicting and len(prediction) <= MAX_ANSWER:
            self._send(_Type.PREDICTION, _HEAD.pack(question.serial, 0, 0) + prediction)

    def _resolve(self, question: _Question) -> None:
        resolver, is_right = question.service.resolver, False
        try:
            if question.is_forgotten:
                raise ResolveError("nobody waits for it")
            real = resolver.resolve(question.data, functools.partial(self._guess, question))
            outcome, answer = _Outcome.ANSWERED, _frozen(real)
            if len(answer) > MAX_ANSWER:
                raise ResolveError(f"the answer has {len(answer)} bytes, and the limit is 1 MiB")
            if question.prediction is not None:
                is_right = bool(resolver.equivalent(question.prediction, answer))
        except ResolveError as error:
            outcome = _Outcome.REFUSED if isinstance(error, RefusedError) else _Outcome.FAILED
            answer = str(error).encode(errors="replace")[:_LONGEST_EXPLANATION]
        except BaseException:  # noqa: BLE001 - the guest must get an answer
            _log.exception("resolver '%s' failed to resolve", question.service.name)
            outcome, answer = _Outcome.FAILED, b"it has a fault, which the host has logged"
        # First, so that the guest's next question meets the new verdict.
        self._score(question, is_right)
        self._answer(question.serial, outcome, answer, is_right)

    def _score(self, question: _Question, is_right: bool) -> None:
        """What follows from a wrong prediction says nothing of the resolver."""
        record = question.service.record
        with self._lock:
            if question.prediction is None or question.is_scored:
                return
            question.is_scored = True
            before = record.score.is_predicting
            record.add(is_right)
            now = record.score.is_predicting
        if now != before:
            news = "is right again, and predicts" if now else "is often wrong, and stops predicting"
            _log.info("resolver '%s' %s", question.service.name, news)

    def _answer(self, serial: int, outcome: _Outcome, data: bytes, is_right: bool = False) -> None:
        self._questions.pop(serial, None)
        self._send(_Type.ANSWER, _HEAD.pack(serial, is_right, outcome) + data)

    def _send(self, type: _Type, payload: bytes) -> None:
        with suppress(DisconnectedError):  # `_serve` sees that too
            self._link.send(type, payload)
