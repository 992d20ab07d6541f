# SPDX-License-Identifier: GPL-2.0-or-later
"""A compile job and pgbench, in a guest with Debian's programs and ext4."""

import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from lab.guests.database_guest import create_data_image, data_disk, database_machine, enter_debian
from lab.host import PATIENCE, REPOSITORY, LabError, run
from lab.hosts.cluster import Cluster, cluster
from lab.network.clients import clean_environment, pgbench_command
from lab.network.lan import LanNic

PGBENCH_CLIENTS = 4


@contextmanager
def workload_cluster(folder: Path) -> Iterator[Cluster]:
    data = data_disk(create_data_image(folder / "data.img", pgbench_scale=1))
    machine = database_machine(data, {}, LanNic("lan"))
    with cluster(replace(machine, files=_compiler() | _sources(folder))) as pair:
        debian = enter_debian(pair.primary)
        debian.mount()
        debian.postgres("start")
        yield pair


def compile_sources(pair: Cluster, files: int) -> float:
    """Seconds for gcc -O2 to write so many objects to the disk. Only its end is output."""
    gcc = Path(shutil.which("gcc") or "gcc").resolve()
    started = time.perf_counter()
    pair.primary.agent.run(
        "set -e; export PATH=/usr/bin:$PATH; cd /mnt/srv\n"
        f"for source in $(ls /src/*.i | head -n {files}); do {gcc} -O2 -c $source; done; sync",
        timeout=5 * PATIENCE,
    )
    return time.perf_counter() - started


def pgbench(pair: Cluster, seconds: int) -> float:
    """Transactions a second, from the client's host."""
    load = (f"--client={PGBENCH_CLIENTS}", f"--time={seconds}")
    done = subprocess.run(
        pgbench_command(pair.primary, *load, on=pair.network.client),
        env=clean_environment(),
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode or not (found := re.search(r"tps = ([\d.]+)", done.stdout)):
        raise LabError(f"pgbench failed: {done.stdout}{done.stderr}")
    return float(found[1])


def _compiler() -> dict[str, Path]:
    """This host's gcc and assembler with their libraries, at the same paths in the guest."""
    names = ["gcc", "as", run("gcc", "-print-prog-name=cc1").strip()]
    gcc, *helpers = (Path(shutil.which(name) or name) for name in names)
    programs = [gcc.resolve(), *helpers]
    libraries = re.findall(r"(/\S+) \(0x", run("ldd", *programs))
    return {str(path): Path(path) for path in (*programs, *libraries)}


def _sources(folder: Path) -> dict[str, Path]:
    """The lab's own agent, preprocessed so that the guest needs no headers."""
    sources = sorted((REPOSITORY / "lab/programs/agent").glob("*.c"))
    for source in sources:
        run("gcc", "-E", "-O2", "-D_GNU_SOURCE", "-o", folder / f"{source.stem}.i", source)
    return {f"/src/{source.stem}.i": folder / f"{source.stem}.i" for source in sources}
