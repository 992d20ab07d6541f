# SPDX-License-Identifier: GPL-2.0-or-later
"""A small guest that asks for predictions, and the command that answers it."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lab.guests.initramfs import static_program
from lab.host import REPOSITORY, LabError, wait_for
from lab.machines.vm import LabVM

_LIBRARY = (REPOSITORY / "guest-tools/lib", REPOSITORY / "guest-tools/include")


def asking_programs() -> dict[str, Path]:
    """For `Machine.files`: the example `chain`, and `asker`."""
    folders = {"chain": REPOSITORY / "examples/predict", "asker": REPOSITORY / "lab/programs/asker"}
    return {f"/bin/{name}": static_program(name, at, *_LIBRARY) for name, at in folders.items()}


def has_controller(vm: LabVM) -> bool:
    return bool(vm.qmp("query-speculation")["predictions"]["controller"])


@contextmanager
def controller_process(vm: LabVM, *python_arguments: object) -> Iterator["subprocess.Popen[str]"]:
    """A Python program that answers the VM, until the block ends or the process is killed."""
    wait_for(lambda: not has_controller(vm), "the last controller to go")
    command = ["setpriv", "--pdeathsig", "KILL", sys.executable, *map(str, python_arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: has_controller(vm) or process.poll() is not None, "the controller")
            if process.returncode is not None:
                raise LabError(f"the controller exited with {process.returncode}")
            yield process
        finally:
            process.kill()


@contextmanager
def specvm_predict(vm: LabVM, *options: str) -> Iterator["subprocess.Popen[str]"]:
    with controller_process(vm, "-m", "specvm", "predict", vm.spare_qmp, *options) as process:
        yield process
