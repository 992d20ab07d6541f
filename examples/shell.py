#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0-or-later
"""shell.py DOMAIN: a shell for a guest that runs the likely next command while you type.

The guess runs in a fork. If you enter that command, the fork becomes the VM; otherwise it is
dropped. The VM's other output is held meanwhile, and a result is as old as its guess. Each
line runs in a new `sh`. Ctrl-D or Ctrl-C ends the shell.
"""

import os
import select
import sys
import termios
import threading
import tty
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing

import specvm

# Without a key for this many seconds, the guess is dropped and the VM's clients hear it again.
IDLE_SECONDS = 10


def predict(past: list[str], prefix: str) -> str | None:
    """What last followed the last command, or else the latest one that begins with `prefix`."""
    followers = [past[at] for at in range(1, len(past)) if past[at - 1] == past[-1]]
    candidates = (past if prefix else []) + followers
    return next((each for each in reversed(candidates) if each.startswith(prefix)), None)


class Guess:
    """Runs a command in a fork, and then waits to hear whether it was the right one."""

    def __init__(self, vm: specvm.VM, worker: ThreadPoolExecutor, command: str) -> None:
        self.command = command
        self.has_run = threading.Event()
        self._is_decided = threading.Event()
        self._is_wrong = threading.Event()
        self._adopted: Future[specvm.Completed | None] = Future()
        self._ended: Future[specvm.Completed | None] = worker.submit(self._race, vm)

    def _race(self, vm: specvm.VM) -> None:
        with vm.racing(1) as race:
            try:
                done = race.forks[0].run(["sh", "-c", self.command], cancel=self._is_wrong)
            except (specvm.GuestError, specvm.MonitorError):  # dropped, or the fork has ended
                return
            finally:
                self.has_run.set()
            # A fork has no network, so what fails there may still work in the VM.
            if done.returncode == 0 and self._is_decided.wait() and not self._is_wrong.is_set():
                race.adopt(0, keep=False)
                self._adopted.set_result(done)

    def adopt(self) -> specvm.Completed | None:
        """None if the command has still to run. The user need not wait for the fork's removal."""
        self._is_decided.set()
        wait([self._adopted, self._ended], return_when=FIRST_COMPLETED)
        return (self._adopted if self._adopted.done() else self._ended).result()

    def drop(self) -> None:
        self._ended.cancel()
        self._is_wrong.set()
        self._is_decided.set()


class Shell:
    def __init__(self, vm: specvm.VM) -> None:
        self.guess: Guess | None = None
        self._vm = vm
        self._past: list[str] = []
        self._is_closed = threading.Event()
        # A VM is for one thread at a time.
        self._worker = ThreadPoolExecutor(1)

    def expect(self, command: str | None) -> None:
        if self.guess and self.guess.command != command:
            self.guess.drop()
            self.guess = None
        if command and not self.guess:
            self.guess = Guess(self._vm, self._worker, command)

    def typed(self, prefix: str) -> None:
        self.expect(predict(self._past, prefix))

    def enter(self, command: str) -> specvm.Completed:
        self._past.append(command)
        done = self.guess.adopt() if self.guess and self.guess.command == command else None
        self.expect(None)
        words = ["sh", "-c", command]
        return done or self._worker.submit(self._vm.run, words, cancel=self._is_closed).result()

    def close(self) -> None:
        self.expect(None)
        self._is_closed.set()
        self._worker.shutdown()


def read_line(shell: Shell) -> str | None:
    """None at the end of the input."""
    line, shown = b"", "$ "
    while True:
        print(shown, end="", flush=True)
        text = line.decode(errors="ignore")
        shell.typed(text)
        if not select.select([0], [], [], IDLE_SECONDS)[0]:
            shell.expect(None)
        match key := os.read(0, 1):
            case b"" | b"\x04" | b"\n":
                print()
                return text if key == b"\n" else None
            case b"\x7f" | b"\b":
                line, shown = text[:-1].encode(), "\b \b" * bool(text)
            case _:
                line += key
                shown = line.decode(errors="ignore").removeprefix(text)


def main(domain: str) -> None:
    settings = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        with specvm.connect(domain) as vm, closing(Shell(vm)) as shell:
            while (line := read_line(shell)) is not None:
                if line.strip():
                    done = shell.enter(line)
                    print((done.stdout + done.stderr).decode(errors="replace"), end="")
    except KeyboardInterrupt:
        sys.exit(130)
    except specvm.Error as error:
        sys.exit(str(error))
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, settings)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not os.isatty(0):
        sys.exit("usage, on a terminal: shell.py DOMAIN")
    main(sys.argv[1])
