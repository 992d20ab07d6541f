# SPDX-License-Identifier: GPL-2.0-or-later
"""Runs tests under KVM: this machine's if it has what they need, else the nested host's."""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from lab.guests import debian, guest_tools
from lab.guests.database_guest import data_template
from lab.guests.desktop import desktop_files
from lab.guests.desktop.viewers import viewer_binary
from lab.guests.driver import driver_module
from lab.guests.initramfs import initramfs
from lab.guests.kernel import kernel
from lab.guests.predictions import asking_programs
from lab.guests.qemu_ga import qemu_ga_files
from lab.guests.tracker import guest_command
from lab.host import REPOSITORY, LabError
from lab.hosts.nested import DIRTY_BITMAP, Setting, nested_host, runs_here
from lab.network.clients import pgbench_binary
from lab.packages import unpacked
from lab.programs.actor import actor_binary
from lab.programs.crowd import crowd_binary
from lab.programs.store import store_binary
from lab.programs.tenant import tenant_binary
from lab.storage import powercut

_RESULTS = REPOSITORY / "build/kvm"
_DAYS = 48 * 3600


def fill_cache() -> None:
    """The nested host cannot download, and compiles very slowly."""
    for_guests = (actor_binary, crowd_binary, store_binary, tenant_binary, asking_programs)
    tools = (guest_command, guest_tools.package, qemu_ga_files, desktop_files, debian.image)
    for build in (initramfs, *for_guests, *tools, powercut.built, viewer_binary, pgbench_binary):
        build()
    driver_module(kernel())
    for pgbench_scale in (0, 1):
        data_template(pgbench_scale)
    for package in ("ovmf", "etcd-server"):
        unpacked(package)


def _run_here(arguments: Sequence[str], setting: Setting) -> int:
    command = [str(REPOSITORY / "scripts/run-tests.sh"), *arguments]
    return subprocess.run(command, env=os.environ | setting.environment, check=False).returncode


def _run_nested(arguments: Sequence[str], setting: Setting, folder: Path) -> int:
    fill_cache()
    with nested_host(6144, folder=folder) as host:
        host.log.write_text("")
        follow = ["setpriv", "--pdeathsig", "TERM", "tail", "-n", "+1", "-f", str(host.log)]
        with subprocess.Popen(follow) as follower:
            try:
                host.pytest("-m", *arguments, setting=setting, timeout=_DAYS)
            except LabError as error:
                print(f"\n{str(error).splitlines()[0]} See {host.log}", file=sys.stderr)
                return 1
            finally:
                follower.terminate()
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="make test-kvm",
        description=__doc__,
        epilog="The rest goes to pytest.",
        allow_abbrev=False,
    )
    parser.add_argument("--accelerator", default=DIRTY_BITMAP, help="QEMU's -accel option")
    parser.add_argument("--backend", default="portable", choices=["portable", "module"])
    parser.add_argument("-m", dest="marks", default="not long", help="as pytest's")
    parser.add_argument("--resume", action="store_true", help="leave out what has passed")
    parser.add_argument("--results", type=Path, default=_RESULTS, help="a folder for them")
    ours, theirs = parser.parse_known_args()

    setting = Setting(ours.accelerator, ours.backend)
    folder = ours.results.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    ledger = folder / f"{setting.accelerator},{setting.backend}.txt"
    if not ours.resume:
        ledger.write_text("")
    marks = f"guest and not own_host and ({ours.marks})"
    options = ["-v", "-p", "lab.hosts.ledger", f"--ledger={ledger}", *theirs]
    if runs_here(setting):
        return _run_here([marks, *options], setting)
    return _run_nested([f"{marks} and not downloads", *options], setting, folder)


if __name__ == "__main__":
    sys.exit(main())
