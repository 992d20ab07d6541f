# SPDX-License-Identifier: GPL-2.0-or-later
"""Restore points and forks beside those of microsandbox, which needs KVM.

Both run the same busybox scripts through their own Python libraries. A round is: change some
pages, keep a point, fork and run a command, then go back to the point and run a command.
"""

import asyncio
import hashlib
import importlib
import io
import json
import os
import sys
import tarfile
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import specvm
from benchmarks.checkpoint import Samples
from benchmarks.history.shell import commanded_guest
from benchmarks.result import Result
from benchmarks.under_kvm import measured
from lab.cache import cached
from lab.host import LabError
from lab.host import run as run_program
from lab.packages import unpacked

_VERSION = "0.7.11"
_RAM_MIB = 256
_IMAGE = "localhost/busybox:bench"
_FILL = "mkdir -p /dev/shm; dd if=/dev/urandom of=/dev/shm/held bs=1M count=64"
_CHANGE = "dd if=/dev/urandom of=/dev/shm/held bs=4000k count=1 iflag=fullblock conv=notrunc"
_CHECK = "test -s /dev/shm/held"
# On the nested host's usual CPU, microsandbox dies of an illegal instruction.
_NESTED_CPU = "max,-la57"


def _tar(files: Mapping[str, bytes | str]) -> bytes:
    """A string is the target of a link."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.mode = 0o755
            if isinstance(content, str):
                entry.type, entry.linkname = tarfile.SYMTYPE, content
                archive.addfile(entry)
            else:
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def _image() -> bytes:
    """As from `docker save`. microsandbox takes full snapshots only of such an image."""
    busybox = next(unpacked("busybox-static").glob("**/bin/busybox"))
    layer = _tar(
        {
            "bin/busybox": busybox.read_bytes(),
            **{f"bin/{applet}": "busybox" for applet in ("sh", "dd", "mkdir")},
            "etc/passwd": b"root:x:0:0::/:/bin/sh\n",
            "etc/group": b"root:x:0:\n",
        }
    )
    layers = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
    config = {"architecture": "amd64", "os": "linux", "config": {}, "rootfs": layers}
    manifest = [{"Config": "config.json", "RepoTags": [_IMAGE], "Layers": ["layer.tar"]}]
    texts = {"config.json": config, "manifest.json": manifest}
    return _tar({"layer.tar": layer} | {name: json.dumps(t).encode() for name, t in texts.items()})


def _installed() -> Path:
    def install(folder: Path) -> None:
        pip = sys.executable, "-m", "pip", "install", "--only-binary=:all:"
        run_program(*pip, "--target", folder, f"microsandbox=={_VERSION}")

    return cached("microsandbox", [_VERSION], install)


async def _measure_peer(library: Any, rounds: list[Samples]) -> None:
    async def shell(sandbox: Any, script: str) -> None:
        if not (done := await sandbox.exec("/bin/sh", ["-c", script])).success:
            raise LabError(f"'{script}' failed in microsandbox: {done.stderr_text}")

    parent = await library.Sandbox.create(
        "parent",
        image=_IMAGE,
        pull_policy=library.PullPolicy.NEVER,
        memory=_RAM_MIB,
        cpus=1,
    )
    try:
        await shell(parent, _FILL)
        for number, samples in enumerate(rounds):
            await shell(parent, _CHANGE)
            with samples.timing("keep"):
                point = await library.Snapshot.create(
                    f"p{number}", from_sandbox="parent", full=True
                )
            with samples.timing("fork"):
                copy = await parent.fork(f"fork{number}")
                await shell(copy, _CHECK)
            await copy.kill()
            with samples.timing("rewind"):
                copy = await library.Sandbox.restore(point, name=f"back{number}", cow_memory=True)
                await shell(copy, _CHECK)
            await copy.kill()
    finally:
        await parent.kill()


def _measure_ours(rounds: list[Samples]) -> None:
    def shell(vm: specvm.VM, script: str) -> None:
        if (done := vm.run(["sh", "-c", script])).returncode:
            raise LabError(f"'{script}' failed in the guest: {done.stderr!r}")

    with commanded_guest(_RAM_MIB) as vm:
        shell(vm, _FILL)
        for number, samples in enumerate(rounds):
            shell(vm, _CHANGE)
            with samples.timing("keep"):
                vm.keep(f"p{number}")
            with ExitStack() as stack, samples.timing("fork"):
                shell(stack.enter_context(vm.forked()), _CHECK)
            with samples.timing("rewind"):
                vm.rewind(f"p{number}")
                shell(vm, _CHECK)


def measure(quick: bool) -> dict[str, Any]:
    """The first round, which stores all RAM, is apart from the later ones."""
    samples = {peer: (Samples(), Samples()) for peer in ("ours", "microsandbox")}
    rounds = {
        peer: [first] + [later] * (1 if quick else 3) for peer, (first, later) in samples.items()
    }
    with tempfile.TemporaryDirectory(prefix="msb-", dir="/var/tmp") as folder:
        os.environ["MSB_HOME"] = folder
        sys.path.append(str(_installed()))
        (image := Path(folder, "image.tar")).write_bytes(_image())
        run_program(_installed() / "microsandbox/_bundled/bin/msb", "load", "--input", image)
        asyncio.run(_measure_peer(importlib.import_module("microsandbox"), rounds["microsandbox"]))
    _measure_ours(rounds["ours"])
    return {
        peer: later.summary() | {f"first_{name}": each for name, each in first.summary().items()}
        for peer, (first, later) in samples.items()
    }


def run(quick: bool) -> Result:
    _installed()  # the nested host has no network
    details, accelerator = measured(measure, quick, nested_cpu=_NESTED_CPU)
    ratios = {
        f"{name}_vs_microsandbox": details["microsandbox"][name]["median_ms"] / ours["median_ms"]
        for name, ours in details["ours"].items()
    }
    return Result(ratios, details | {"version": _VERSION}, accelerator)
