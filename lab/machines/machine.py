# SPDX-License-Identifier: GPL-2.0-or-later
"""A VM's description, and the QEMU arguments that follow from it."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from lab.guests.initramfs import initramfs
from lab.guests.kernel import DEFAULT_SERIES, kernel
from lab.machines.devices import Device, Wiring, escape
from lab.packages import unpacked

# Leaves out what is slow under emulation, and traffic that nobody asked for.
KERNEL_ARGS = (
    "console=ttyS0 quiet mitigations=off nokaslr no_timer_check tsc=reliable cryptomgr.notests "
    "init_on_alloc=0 rodata=off audit=0 lsm=capability ipv6.disable=1 scsi_mod.scan=sync "
    "initcall_blacklist=jent_mod_init,trace_eval_init "
    # Searching all 256 buses takes 50,000 exits from the guest, five in six of a boot's.
    "pci=noearly,lastbus=0 "
    # The default, fq_codel, drops packets that a waiting VM has kept queued for long.
    "sysctl.net.core.default_qdisc=pfifo_fast"
)


def default_accelerator() -> str:
    """KVM only where the CPU itself virtualises: software variants cannot boot our guests."""
    if chosen := os.environ.get("SPECVM_ACCELERATOR"):
        return chosen
    return "kvm" if re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text()) else "tcg"


def uses_kvm() -> bool:
    return default_accelerator().startswith("kvm")


@dataclass(frozen=True)
class Machine:
    """By default a small busybox guest with a console, the agent and a speculation object."""

    type: str = "q35"  # may go on with machine options
    cpus: int = 1
    memory_mib: int = 192
    firmware: Literal["bios", "uefi"] = "bios"
    accelerator: str = field(default_factory=default_accelerator)
    cpu: str = "qemu64,+rdrand"  # without RDRAND, the guest is slow to seed its generator
    devices: Sequence[Device] = ()

    # Under TCG, stock QEMU 10.0 can abort in iotlb_to_section() if one vCPU maps a PCI
    # device while another runs. So all vCPUs but the first come online after the boot; or,
    # for a guest that needs them earlier or remaps later, they take turns on one thread.
    interleave: bool = False

    # Properties of the object, or None for no object. "allow" defaults to the agent.
    speculation: Mapping[str, object] | None = field(default_factory=dict)

    modules: Sequence[str] = ()  # beside the drivers of the devices
    files: Mapping[str, Path] = field(default_factory=dict)  # to add to the initramfs
    initrd: Path | None = None  # in place of the small guest
    kernel_series: str = DEFAULT_SERIES
    kernel_args: str = ""

    def wire(self, folder: Path, *, dry_run: bool = False) -> Wiring:
        """Prepare a start of this machine, with its sockets and logs in `folder`."""
        wiring = Wiring(folder, kernel_series=self.kernel_series, dry_run=dry_run)
        wiring.args += ["-nodefaults", "-no-user-config", "-display", "none"]
        interleave = self.interleave and self.accelerator == "tcg"
        accelerator = "tcg,thread=single" if interleave else self.accelerator
        wiring.args += ["-machine", self.type, "-accel", accelerator, "-cpu", self.cpu]
        wiring.args += ["-smp", str(self.cpus), "-m", f"{self.memory_mib}M"]
        if self.speculation is not None:
            properties = {"allow": ["agent"], **self.speculation}
            if backend := os.environ.get("SPECVM_RAM_BACKEND"):
                properties.setdefault("ram-backend", backend)
            wiring.add("-object", {"qom-type": "speculation", "id": "spec", **properties})
        if self.firmware == "uefi":
            _plug_uefi(wiring)
        _plug_console_and_agent(wiring)
        for device in self.devices:
            device.plug(wiring)

        modules = list(dict.fromkeys([*wiring.modules, *self.modules]))
        wiring.args += ["-kernel", str(kernel(self.kernel_series).image)]
        files = {**wiring.files, **self.files}
        wiring.args += [
            "-initrd",
            str(self.initrd or initramfs(modules, files, self.kernel_series)),
        ]
        kernel_args = f"{KERNEL_ARGS} {self.kernel_args}"
        if "audit=1" in self.kernel_args:  # which does not undo an audit=0 before it
            kernel_args = kernel_args.replace("audit=0 ", "")
        if accelerator == "tcg" and self.cpus > 1:
            kernel_args += " maxcpus=1"
            for cpu in range(1, self.cpus):
                wiring.setup.append(f"echo 1 >/sys/devices/system/cpu/cpu{cpu}/online")
        wiring.args += ["-append", kernel_args]
        return wiring


def _plug_console_and_agent(wiring: Wiring) -> None:
    wiring.args += ["-chardev", f"file,id=console,path={escape(wiring.folder / 'console.log')}"]
    wiring.add("-device", {"driver": "isa-serial", "chardev": "console", "index": 0})
    wiring.add_socket_chardev("agent")
    if wiring.kernel_series != DEFAULT_SERIES:  # which has them built in
        wiring.modules += ["virtio_pci", "virtio_console"]
    wiring.add("-device", {"driver": "virtio-serial-pci", "id": "ports", "max_ports": 8})
    wiring.add("-device", {"driver": "virtserialport", "chardev": "agent", "name": "agent"})


def _plug_uefi(wiring: Wiring) -> None:
    ovmf = unpacked("ovmf") / "usr/share/OVMF"
    variables = shutil.copy(ovmf / "OVMF_VARS_4M.fd", wiring.folder / "uefi-variables.fd")
    code = ovmf / "OVMF_CODE_4M.fd"
    wiring.args += ["-drive", f"if=pflash,format=raw,readonly=on,file={escape(code)}"]
    wiring.args += ["-drive", f"if=pflash,format=raw,file={escape(variables)}"]
    wiring.modules.append("efivarfs")
    wiring.setup.append("mount -t efivarfs efivars /sys/firmware/efi/efivars")
