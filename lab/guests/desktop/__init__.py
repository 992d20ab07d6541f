# SPDX-License-Identifier: GPL-2.0-or-later
"""A small guest with a screen, sound and a clipboard, and the servers for its viewers.

with boot(desktop_machine("virtio-vga")) as vm, view(vm, "spice") as viewer:
    vm.agent.call("mode", 640, 480, 7)
    viewer.wait_picture(picture(640, 480, 7))

guest/ has the agent's further verbs.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lab.guests.initramfs import static_program
from lab.host import REPOSITORY
from lab.machines.devices import Device, Wiring, escape
from lab.machines.machine import Machine
from lab.machines.vm import LabVM

CLIPBOARD_PORT = "/dev/clipboard"

_SOUND_CARDS = {
    "hda": (["ich9-intel-hda", "hda-duplex"], ["snd-hda-codec-generic", "snd-hda-intel"]),
    "ac97": (["AC97"], ["snd-intel8x0"]),
}


def desktop_files() -> Mapping[str, Path]:
    """For an initramfs: an agent that has the further verbs."""
    folders = (REPOSITORY / "lab/programs/agent", Path(__file__).parent / "guest")
    return {"bin/agent": static_program("agent", *folders, headers_of=("libdrm", "spice-protocol"))}


@dataclass(frozen=True)
class Desktop:
    """A graphics card, with both servers on sockets in the VM's folder."""

    card: str
    sound: str | None = None

    def plug(self, wiring: Wiring) -> None:
        # Tests compare samples, and want to be told of the cursor's moves.
        exact = "playback-compression=off,image-compression=off,agent-mouse=off"
        spice = f"unix=on,addr={escape(wiring.folder / 'spice.sock')},disable-ticketing=on"
        wiring.args += ["-spice", f"{spice},{exact}"]
        wiring.args += ["-vnc", f"unix:{escape(wiring.folder / 'vnc.sock')}"]
        wiring.args += ["-device", f"{self.card},id=card"]
        wiring.modules += ["evdev", "virtio-gpu" if "virtio" in self.card else "bochs"]

        wiring.args += ["-chardev", "spicevmc,id=clipboard,name=vdagent"]
        port = {"chardev": "clipboard", "name": "com.redhat.spice.0", "nr": 7}
        wiring.add("-device", {"driver": "virtserialport", **port})
        wiring.setup.append(f"ln -s /dev/vport*p7 {CLIPBOARD_PORT}")

        if self.sound:
            (*controller, codec), modules = _SOUND_CARDS[self.sound]
            wiring.args += ["-audiodev", "spice,id=speakers"]
            for device in [*controller, f"{codec},audiodev=speakers"]:
                wiring.args += ["-device", device]
            wiring.modules += [*modules, "snd-mixer-oss", "snd-pcm-oss"]
            wiring.setup.append("until [ -e /dev/dsp -a -e /dev/mixer ]; do usleep 50000; done")


def desktop_machine(card: str, *devices: Device, sound: str | None = None) -> Machine:
    return Machine(memory_mib=256, devices=[Desktop(card, sound), *devices], files=desktop_files())


def echo_keys(vm: LabVM, *disk: str) -> None:
    """From now on the guest paints each key's code, after saving it on the disk if given."""
    event = vm.agent.run("grep -l 'AT Translated' /sys/class/input/event*/device/name")
    vm.agent.call("echo-keys", f"/dev/input/{event.split('/')[4]}", *disk)
