# SPDX-License-Identifier: GPL-2.0-or-later
"""A controller with a resolver of its own: the SHA-256 of a file in a folder on the host.

host$ python3 digests.py web1 /srv/images
guest$ specvm-guest ask digest debian.iso
"""

import hashlib
import sys
from pathlib import Path

import specvm


class Digests(specvm.Resolver):
    """Predicts that a file is as it was the last time, while it reads all of it again."""

    def __init__(self, folder):
        self._folder = folder
        self._last = {}

    def predict(self, question):
        return self._last.get(question)

    def resolve(self, question, guess):
        # The guest chooses among the files, and never supplies a path.
        files = {bytes(Path(each.name)): each for each in self._folder.iterdir() if each.is_file()}
        if question not in files:
            raise specvm.RefusedError("there is no such file")
        with files[question].open("rb") as file:
            digest = self._last[question] = hashlib.file_digest(file, "sha256").hexdigest().encode()
        return digest


if __name__ == "__main__":
    domain, folder = sys.argv[1:]
    with specvm.connect(domain) as vm:
        controller = vm.resolve({"digest": Digests(Path(folder))})
    with controller:
        controller.wait()
