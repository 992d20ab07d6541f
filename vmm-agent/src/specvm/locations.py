# SPDX-License-Identifier: GPL-2.0-or-later
"""Where specvm's programs are, and the files that QEMU keeps beside others."""

import os
import shutil
import sys
from pathlib import Path

from specvm.errors import Error

# The first two follow an image's path, and the others a journal's.
MARKER_SUFFIX = ".specvm-marker"
JOURNAL_SUFFIX = ".specvm-journal"
REPLICA_SUFFIX = ".replica"
HISTORY_SUFFIXES = (".history", ".history-index")
TPM_SUFFIX = ".tpm"
TPM_SUFFIXES = (TPM_SUFFIX, f"{TPM_SUFFIX}-replaced", f"{TPM_SUFFIX}{MARKER_SUFFIX}")
# The end of the name of the folder that a fork of a libvirt domain has.
FORK_FOLDER_SUFFIX = ".specvm-fork"
# The QOM path of the device whose disk is the TPM's image.
TPM_DEVICE = "/machine/tpm-state"

_QEMU = "specvm-qemu"


def _own_bin_folders() -> list[Path]:
    package = Path(__file__).parent
    # In a build, the virtual environment lies beside bin/.
    folders = [Path(sys.prefix).parent / "bin"]
    if package.match("lib/specvm/python/specvm"):
        folders.insert(0, package.parents[3] / "bin")
    return folders


def find_qemu() -> Path:
    """The emulator. Links are kept: their names outlast an upgrade."""
    # systemd and cron have a short PATH.
    folders = [*map(str, _own_bin_folders()), *os.get_exec_path(), "/usr/local/bin", "/usr/bin"]
    path = os.environ.get("SPECVM_QEMU") or shutil.which(_QEMU, path=os.pathsep.join(folders))
    if not path:
        raise Error(f"{_QEMU} was not found. Put it on PATH, or name it in SPECVM_QEMU.")
    return Path(path).absolute()


def find_command() -> list[str]:
    """The words that run this very `specvm` from another process."""
    if Path(sys.argv[0]).name == "specvm":
        return [str(Path(sys.argv[0]).absolute())]
    installed = _own_bin_folders()[:-1]
    return [str(installed[0] / "specvm")] if installed else [sys.executable, "-m", "specvm"]
