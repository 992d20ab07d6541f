# SPDX-License-Identifier: GPL-2.0-or-later
"""Waiting for a guest's agent, and reading from the console why it does not come."""

import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from specvm.cloud import process
from specvm.cloud.folder import Folder
from specvm.errors import Error, MonitorError
from specvm.guest.obstacles import way_to_run
from specvm.guest.port import Port
from specvm.units import format_duration

_TAIL_LINES = 15
_TAIL_BYTES = 256 << 10
_PAUSE = 0.25
# Seconds from a login prompt to the agent, in a guest that shows no sign of cloud-init.
_GRACE = 60

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[P\]].*?(?:\x07|\x1b\\)|.)")
_OTHER_FIRMWARE = "found nothing to boot. Check that the image is for x86-64, or try"
# Not any panic: Ubuntu first tries to boot without its initrd, and reboots if that fails.
_DEAD_ENDS = {
    "No bootable device": f"the BIOS {_OTHER_FIRMWARE} --uefi",
    "No bootable option": f"UEFI {_OTHER_FIRMWARE} --bios",
    "Start PXE over": f"UEFI {_OTHER_FIRMWARE} --bios",
    "UEFI Interactive Shell": f"UEFI {_OTHER_FIRMWARE} --bios",
    "grub rescue>": "GRUB cannot read the disk. Check the image",
    "(initramfs)": "the guest cannot mount its root. Check the image",
    "end Kernel panic": "the guest's kernel panicked. Check the image, or give more --memory",
}


class BootError(Error):
    """The guest did not come up. `console` has its last lines, without control characters."""

    def __init__(self, message: str, console: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.console = tuple(console)


def read_console(folder: Folder) -> list[str]:
    text = ""
    with suppress(FileNotFoundError), folder.console.open("rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - _TAIL_BYTES, 0))
        text = _ESCAPES.sub("", file.read().decode(errors="replace"))
    lines = (line if line.isprintable() else _printable(line) for line in text.splitlines())
    return [line.rstrip() for line in lines if line.strip()]


def _printable(line: str) -> str:
    return "".join(filter(str.isprintable, line.expandtabs()))


def _is_up(folder: Folder) -> bool:
    """Without a request to the agent, whose one line a command may be using."""
    with suppress(MonitorError), process.connect(folder) as monitor:
        if (state := monitor.execute("query-status", None)["status"]) not in (
            "running",
            "shutdown",
        ):
            raise Error(f"{folder.domain}: the VM is in state '{state}'. {way_to_run(state)}.")
        return Port(monitor).is_open_in_guest()
    return False


def await_agent(folder: Folder, timeout: float, progress: Callable[[str], object]) -> None:
    began = last_without_prompt = time.monotonic()
    has_cloud_init = False
    while not _is_up(folder):
        now, lines = time.monotonic(), read_console(folder)
        tail = lines[-_TAIL_LINES:]
        has_cloud_init = has_cloud_init or any("Cloud-init v." in line for line in lines)
        if has_cloud_init or not any(" login:" in line for line in lines):
            last_without_prompt = now

        problem = next((why for sign, why in _DEAD_ENDS.items() if sign in "".join(tail)), None)
        if not process.find(folder):
            problem = f"QEMU has ended: {process.last_words(folder) or 'the guest powered off'}"
        elif now - last_without_prompt > _GRACE:
            problem = "the guest has booted without cloud-init. Use an image that has it"
        elif not problem and now - began > timeout:
            problem = (
                f"the guest's agent did not start in {format_duration(timeout)}. "
                "If the guest is only slow, give a longer --timeout"
            )
        if problem:
            raise BootError(f"{folder.name}: {problem}. See '{folder.console}'.", tail)
        progress(tail[-1] if tail else "")
        time.sleep(_PAUSE)
