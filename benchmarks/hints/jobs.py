# SPDX-License-Identifier: GPL-2.0-or-later
"""What the peers run. A job is timed from outside, so its last commit counts."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

from benchmarks.result import seconds_for
from benchmarks.xsync.applications import run_postmark
from benchmarks.xsync.peers import Peer
from lab.guests.agent import tcp_service
from lab.guests.guest_tools import SHELL_PORT
from lab.host import REPOSITORY, LabError
from lab.network.bystander import page_latencies

Job = Callable[[Peer], float]
"""Returns its operations a second."""

_FOLDER = "/srv/postmark"
_SOURCES = REPOSITORY / "lab/programs/agent"
# Debian's own configuration, with its access log on the database's file system.
_START_NGINX = """
mkdir /srv/nginx; mount --bind /srv/nginx /var/log/nginx; mount -t tmpfs state /var/lib/nginx
nginx
"""


@dataclass(frozen=True)
class Browsing:
    latencies: Sequence[float]
    commit_rate: float


def prepare(peer: Peer, *, tracked: bool) -> None:
    if tracked:
        peer.guest.run("specvm-guest start")
    peer.guest.run(f"mkdir {_FOLDER} /tmp/sources; {_START_NGINX}")
    peer.guest.run("mke2fs -q -t ext4 -b 4096 -J size=64 -E lazy_itable_init=0 /dev/vdc")
    peer.guest.postgres("start")
    for source in _SOURCES.glob("*.[ch]"):
        peer.guest.run(f"cat >/tmp/sources/{source.name} <<'END'\n{source.read_text()}END")
    peer.vm.agent.run(tcp_service(SHELL_PORT, "chroot /mnt /bin/sh"))


def browse(peer: Peer, orders: Mapping[str, Callable[[], int]], keep_alive: bool) -> Browsing:
    # The database's clients have been waiting for the stopped VM.
    time.sleep(0.2)
    first, started = orders[peer.name](), time.perf_counter()
    latencies = page_latencies(peer.vm, 1, keep_alive=keep_alive)
    count = orders[peer.name]() - first
    return Browsing(latencies, count / (time.perf_counter() - started))


@contextmanager
def mounted(peer: Peer, type: str, options: str, latency: float) -> Iterator[None]:
    """The peer runs, with its folder for the jobs newly mounted."""
    with peer.running():
        peer.guest.run(f"mount -t {type} -o {options} /dev/vdc {_FOLDER}; sync")
        peer.storage.set_sync_latency(latency)
        yield
        peer.storage.set_sync_latency(0)
        peer.guest.run(f"umount {_FOLDER}")


def postmark(peer: Peer, count: int) -> float:
    return count / seconds_for(lambda: run_postmark(peer, count))


def compile_sources(peer: Peer, count: int) -> float:
    """make and gcc on the lab's C files. Each line that make prints goes to a client."""
    objects = " ".join(f"{source.stem}.o" for source in sorted(_SOURCES.glob("*.c"))[:count])
    command = (
        f"export PATH=/usr/bin TMPDIR={_FOLDER}; cd {_FOLDER} && rm -f *.o && cp /tmp/sources/* . "
        f"&& make CFLAGS='-O1 -D_GNU_SOURCE' {objects} 2>&1; status=$?; cd /; echo exit $status"
    )

    def build() -> None:
        lines = [shell.ask(command) or "exit never"]
        while not lines[-1].startswith("exit "):
            lines.append(shell.receive() or "exit never")
        if lines[-1] != "exit 0":
            raise LabError("\n".join(["make failed:", *lines]))

    with closing(peer.vm.connect(SHELL_PORT)) as shell:
        shell.ask("echo ready")
        return count / seconds_for(build)
