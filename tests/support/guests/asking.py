# SPDX-License-Identifier: GPL-2.0-or-later
"""The guest of the tests of predictions, and a resolver that a test drives by hand."""

import threading
from contextlib import ExitStack, contextmanager

import specvm
from lab.guests.driver import HintDevice
from lab.guests.predictions import asking_programs, has_controller
from lab.guests.tracker import Tracker
from lab.host import wait_for
from lab.machines.booted import restore
from lab.machines.devices import Serial
from lab.machines.machine import Machine

OUT = "/dev/port2"


class Scripted(specvm.Resolver):
    """Predicts from `guesses`. `asked` has what went outside, which waits for `answer`."""

    only_reads = True
    concurrency = 256

    def __init__(self, **guesses):
        self.guesses = guesses
        self.asked = []
        self.answered = []
        self._answers = {}
        self._changed = threading.Condition()
        self._otherwise = None

    def predict(self, question):
        guess = self.guesses.get(question.decode())
        return guess and guess.encode()

    def resolve(self, question, guess):
        text = question.decode()
        with self._changed:
            self.asked.append(text)
            self._changed.wait_for(lambda: text in self._answers or self._otherwise)
        answer = self._answers[text] if text in self._answers else self._otherwise(text)
        self.answered.append(text)
        if isinstance(answer, Exception):
            raise answer
        return answer.encode()

    def answer(self, **answers):
        with self._changed:
            self._answers |= answers
            self._changed.notify_all()

    def answer_all(self, how):
        with self._changed:
            self._otherwise = how
            self._changed.notify_all()

    def close(self):
        self.answer_all(lambda _: specvm.ResolveError("closed"))


def asking_machine(*more, **changes):
    devices = [HintDevice(predictions=True), Tracker(start=False), Serial("out", "virtio"), *more]
    return Machine(devices=devices, files=asking_programs(), **changes)


class Asking:
    """What its scripts print goes to `outside`, through the gate."""

    def __init__(self, vm):
        self.vm = vm
        self.controllers = ExitStack()

    @property
    def outside(self):
        return self.vm.channel("out")

    def counts(self):
        return self.vm.status().predictions

    def wait_counts(self, **wanted):
        def matches():
            counts = self.counts()
            return all(getattr(counts, name) == value for name, value in wanted.items())

        wait_for(matches, f"predictions with {wanted}")

    def serve(self, resolver, name="test", *, ahead=False, **options):
        wait_for(lambda: not has_controller(self.vm), "the last controller to go")
        options = {"deadline": 600, "exempt": ["agent"], **options}
        controller = self.vm.resolve({name: resolver}, ask_ahead=[name] * ahead, **options)
        self.controllers.enter_context(controller)
        return controller

    def start(self, script):
        """In the background, where `ask QUESTION` prints an answer as a line."""
        ask = 'ask() { specvm-guest ask test "$@"; echo; }'
        self.vm.agent.start("sh", f"{ask}; ({script}\necho end) >{OUT} 2>&1 </dev/null &")

    def read(self):
        lines = []
        while (line := self.outside.receive()) != "end":
            assert line is not None, f"the script has not ended, after {lines}"
            lines.append(line)
        self.vm.agent.run(f"until true >{OUT}; do sleep 0.01; done 2>&-")
        return lines

    def run(self, script):
        self.start(script)
        return self.read()


@contextmanager
def asked_in(vm):
    asking = Asking(vm)
    with asking.controllers:
        yield asking


@contextmanager
def asking_guest():
    with restore(asking_machine()) as vm, asked_in(vm) as guest:
        yield guest
