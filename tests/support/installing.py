# SPDX-License-Identifier: GPL-2.0-or-later
"""Installing the checkout's build."""

import subprocess

from lab.host import REPOSITORY


def make(verb, **variables):
    """The build is there already, and other tests are using it."""
    settings = [f"{name}={value}" for name, value in variables.items()]
    words = ["make", "--silent", "--old-file=all", "--old-file=setup", verb, *settings]
    return subprocess.run(words, cwd=REPOSITORY, capture_output=True, text=True, check=False)


def installed(**variables):
    done = make("install", **variables)
    assert done.returncode == 0, done.stderr
