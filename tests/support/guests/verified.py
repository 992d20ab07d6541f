# SPDX-License-Identifier: GPL-2.0-or-later
"""The guest of the verifiers' tests, and two ways to control its epochs."""

import os
import signal
import struct
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from lab.guests.service import Service
from lab.host import PATIENCE, REPOSITORY, wait_for
from lab.machines.booted import restore
from lab.machines.devices import Disk, Nic, Serial, create_image
from lab.machines.machine import Machine
from lab.machines.vm import LabVM
from specvm import CommandError
from specvm.qemu.link import Link
from specvm.verify import Epoch
from tests.support.observe import run_state
from tests.support.specvm_command import SPECVM

EPOCH, UNDONE, ENDED, CHECKED, PASS, FOUND, FINISH = range(1, 8)
# The guest's kernel leaves these pages to devmem.
SPARE_RAM = 0x400_0000
# A request then shares an epoch with its first output, and a rollback forgets both. Else the
# guest may have had the request in a clean epoch, and do the same again.
ONLY_OUTPUT_CUTS = {"interval": 60, "epoch_size": 1 << 30}
# Without the first line, the guest asks for the user network's router again 5 s after its first
# packet, which closes an epoch.
_SET_UP = """
arp -s 10.0.2.2 52:55:0a:00:02:02 || exit
mkfifo /tmp/pipe; cat <>/tmp/pipe >/dev/port4 2>&1 &
"""


def new_word():
    """One that no earlier test has left in the guest."""
    return f"word-{uuid.uuid4().hex}"


def write_rule(folder, word):
    path = folder / "rules.yar"
    path.write_text(f'rule marker {{ strings: $word = "{word}" condition: $word }}')
    return path


def write_secrets(folder, *secrets):
    path = folder / "secrets"
    path.write_text("".join(f"{secret}\n" for secret in secrets))
    return path


def write_block(text, block, size=512):
    """A guest's command. The text begins the block, unless it is padded to its end."""
    options = f"bs={size} seek={block} conv=sync,fsync oflag=direct"
    return f"printf '%s' '{text}' | dd of=/dev/vda {options} 2>&-"


def wait_passed(vm):
    """Closes the open epoch, and waits until it has passed or been rolled back."""
    closer = vm.begin()
    with suppress(CommandError):  # a finding has undone it already
        closer.commit()
    now = vm.status().verification
    target = now.passed + now.pending

    def is_settled():
        now = vm.status().verification
        return now.passed >= target or not now.pending

    wait_for(is_settled, "the epochs to pass")


@dataclass
class Verified:
    vm: LabVM
    image: Path
    services: dict[str, Service]

    def image_has(self, text):
        return text.encode() in self.image.read_bytes()

    def drain_journal(self):
        wait_for(lambda: not self.vm.status().journal.used, "the journal to drain")

    def set_free(self):
        if self.vm.status().verification:
            self.vm.unverify(input="drop")
        if run_state(self.vm) == "paused":
            self.vm.qmp("cont")


def verified_machine(image):
    # Else the guest announces itself after each rollback, which closes epochs at odd moments.
    quiet = {"guest_announce": False}
    return Machine(
        devices=[
            Nic("net", properties=quiet),
            Nic("tcp", forward=[7000, 7001], properties=quiet),
            Serial("uart"),
            Serial("virtio", "virtio", number=2),
            Serial("free", "virtio", number=3),
            Serial("pipe", "virtio", number=4),
            Disk("disk", image, iothread=True),
        ],
        speculation={"allow": ["agent", "free"], "journal-size": 64 << 20},
        kernel_args=f"memmap=64K${SPARE_RAM:#x}",
    )


@contextmanager
def verified_guest():
    with tempfile.TemporaryDirectory() as folder:
        image = create_image(Path(folder) / "disk.raw", 48)
        with restore(verified_machine(image), _SET_UP) as vm:
            services = {
                "net": Service(vm, "net"),
                "tcp": Service(vm, 7000),
                "uart": Service(vm, "/dev/ttyS1", "uart"),
                "virtio": Service(vm, "/dev/port2", "virtio"),
                "free": Service(vm, "/dev/port3", "free"),
            }
            # The user network accepts a client before the guest does, whose handshake is output.
            wait_for(lambda: "ESTABLISHED" in vm.agent.run("netstat -tn"), "the connection")
            yield Verified(vm, image, services)


class ByHand:
    """A controller that does only what the test says. It leaves the guest's agent alone."""

    def __init__(self, vm, **options):
        self.vm = vm
        self.link = Link.open(vm._monitor, "speculation-verify", {"exempt": ["agent"], **options})
        self.undone = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.link.close()

    def send(self, type, *numbers):
        self.link.send(type, struct.pack(f"<{len(numbers)}Q", *numbers))

    def next_view(self, timeout=PATIENCE):
        """The id of the next epoch and its descriptor, or None."""
        while message := self.link.receive(timeout):
            (id,) = struct.unpack_from("<Q", message.payload)
            if message.type == EPOCH:
                return id, *message.fds
            self.undone.append(id)
        return None

    def next_epoch(self):
        id, fd = self.next_view()
        try:
            return Epoch(id, fd)
        finally:
            os.close(fd)

    def until(self, word, part="output", verdict=PASS):
        """The first epoch with the word in that part. Those before it get the verdict."""
        seen, end = b"", time.monotonic() + PATIENCE
        while time.monotonic() < end:
            epoch = self.next_epoch()
            seen = seen[-100:] + b"".join(region.data for region in getattr(epoch, part))
            if word.encode() in seen:
                return epoch
            self.send(verdict, epoch.id)
        raise TimeoutError(f"no epoch with {word} in its {part}")


class Command:
    """A controller, once it has attached. It can load the verifiers of tests/support."""

    def __init__(self, words, folder):
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        with Path(self._log.name).open("a") as log:
            self.process = subprocess.Popen(
                list(map(str, words)),
                stdout=log,
                stderr=log,
                env=os.environ
                | {"PYTHONPATH": str(REPOSITORY / "tests/support"), "XDG_STATE_HOME": str(folder)},
                process_group=0,
            )

    def __enter__(self):
        try:
            self.wait_said("verifying with")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._log.close()

    def said(self):
        return Path(self._log.name).read_text()

    def wait_said(self, text):
        wait_for(lambda: self.process.poll() is not None or text in self.said(), repr(text))
        assert text in self.said()

    def interrupt(self):
        """As a terminal does."""
        os.killpg(self.process.pid, signal.SIGINT)

    def status(self):
        return self.process.wait(PATIENCE)


def verify_command(vm, folder, *words):
    cuts = [f"--{name.replace('_', '-')}={value}" for name, value in ONLY_OUTPUT_CUTS.items()]
    return Command([SPECVM, "verify", vm.spare_qmp, *cuts, *words], folder)
