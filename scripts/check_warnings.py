# SPDX-License-Identifier: GPL-2.0-or-later
"""Compiles our files in QEMU's build once more, with warnings as errors.

QEMU's build has one set of flags for all files, and -Werror there would break it for
whoever has a newer compiler than QEMU's own code was written for.
"""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OBJECTS = ROOT / "build/qemu/obj"


def compiles_cleanly(command: str) -> bool:
    # Without ccache in front, and without the outputs from -MD on.
    words = shlex.split(command)
    strict = [*words[1 : words.index("-MD")], "-Werror", "-S", "-o", os.devnull, words[-1]]
    return subprocess.run(strict, cwd=OBJECTS, check=False).returncode == 0


def main() -> None:
    ours = [
        entry["command"]
        for entry in json.loads((OBJECTS / "compile_commands.json").read_text())
        if (OBJECTS / entry["file"]).resolve().is_relative_to(ROOT / "qemu-patches")
    ]
    if not ours:
        sys.exit("specvm: QEMU's build has none of our files. Run make.")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        if not all(list(pool.map(compiles_cleanly, ours))):
            sys.exit("specvm: our C files compile with warnings.")
    print(f"specvm: {len(ours)} C files compile in QEMU without warnings")


if __name__ == "__main__":
    main()
