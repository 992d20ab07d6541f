# SPDX-License-Identifier: GPL-2.0-or-later
"""The checks that need no libvirt: emulator, kernel, supervisor and arbiter."""

import os
import re
import shutil
import subprocess
import uuid
from collections.abc import Iterator
from pathlib import Path

from specvm.arbiter import open_arbiter
from specvm.doctor.finding import Finding
from specvm.errors import Error
from specvm.locations import find_qemu

_TIMEOUT = 30
_SUPERVISOR = "specvm-supervisor.service"
_HOOK = "etc/libvirt/hooks/qemu.d/specvm"


def _output_of(*command: str | Path) -> str:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT,
            check=False,
        )
    except OSError as error:
        raise Error(f"cannot run {command[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise Error(f"{command[0]} did not end in {_TIMEOUT} s") from None
    if done.returncode:
        raise Error(" ".join(done.stderr.split()) or f"{command[0]} ended with {done.returncode}")
    return done.stdout


def examine_emulator() -> Iterator[Finding]:
    fix = "Install specvm's package, or name its specvm-qemu in SPECVM_QEMU."
    try:
        qemu = find_qemu()
        if "speculation" not in _output_of(qemu, "-object", "help").split():
            raise Error(f"{qemu} is a QEMU without speculation")
        version = _output_of(qemu, "--version").partition("\n")[0].replace("emulator version ", "")
        folders = _output_of(qemu, "-L", "help").splitlines()
    except Error as error:
        yield Finding("emulator", "error", str(error).partition(". ")[0], fix)
        return
    yield Finding("emulator", "ok", f"{qemu}, {version}")
    if any(Path(folder, "bios-256k.bin").is_file() for folder in folders):
        yield Finding("firmware", "ok", "SeaBIOS is there")
    else:
        fix = "Keep the folder qemu-bundle beside the binary, or link to the binary."
        yield Finding("firmware", "error", f"{qemu} finds no BIOS", fix)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def examine_kernel(root: Path) -> list[Finding]:
    """What /proc, /sys and /etc below `root` tell."""
    return [_kvm(root), _huge_pages(root), _confinement(root)]


def _kvm(root: Path) -> Finding:
    if not re.search(r"\b(vmx|svm)\b", _read(root / "proc/cpuinfo")):
        fix = "Turn on VT-x, AMD-V or nested virtualisation."
        return Finding("kvm", "warning", "the CPU cannot virtualise, so guests are emulated", fix)
    if not (root / "dev/kvm").exists():
        return Finding("kvm", "warning", "there is no /dev/kvm", "Load kvm_intel or kvm_amd.")
    for module, feature in (("kvm_intel", "ept"), ("kvm_amd", "npt")):
        if _read(root / "sys/module" / module / "parameters" / feature) in ("N", "0"):
            problem = f"rollbacks under KVM need {feature.upper()}, which is off"
            return Finding("kvm", "error", problem, f"Load {module} with {feature}=1.")
    if not os.access(root / "dev/kvm", os.R_OK | os.W_OK):
        problem = "only libvirt's domains can use /dev/kvm, and you cannot"
        return Finding("kvm", "warning", problem, "To run QEMU yourself, join the group kvm.")
    return Finding("kvm", "ok", "available")


def _huge_pages(root: Path) -> Finding:
    setting = "sys/kernel/mm/transparent_hugepage/shmem_enabled"
    # From Linux 6.1 on, QEMU can ask for each huge page.
    release = tuple(map(int, re.findall(r"\d+", _read(root / "proc/sys/kernel/osrelease"))[:2]))
    if re.search(r"\[deny\]" if release >= (6, 1) else r"\[(never|deny)\]", _read(root / setting)):
        problem = "guest RAM gets none, unless rollback is off"
        return Finding("huge pages", "warning", problem, f"Write 'within_size' to /{setting}.")
    return Finding("huge pages", "ok", "not turned off for guest RAM")


def _confinement(root: Path) -> Finding:
    if _read(root / "sys/fs/selinux/enforce") == "1":
        if "specvm label" in _read(root / f"{_HOOK}-journal"):
            return Finding("confinement", "ok", "libvirt's hook gives journals SELinux's labels")
        fix = "Install specvm's package, or run 'sudo make install'."
        # Only root may be able to read it.
        return Finding("confinement", "warning", "found no hook that labels for SELinux", fix)
    is_on = _read(root / "sys/module/apparmor/parameters/enabled") == "Y"
    if not is_on or not (root / "etc/apparmor.d/abstractions/libvirt-qemu").exists():
        return Finding("confinement", "ok", "libvirt uses neither AppArmor nor SELinux")
    has_rules = "specvm" in _read(root / "etc/apparmor.d/local/usr.sbin.libvirtd")
    if has_rules and os.path.isfile(root / _HOOK):  # noqa: PTH113 - False if it cannot look
        return Finding("confinement", "ok", "AppArmor has specvm's rules")
    fix = "Install specvm's package, or run 'sudo make install'."
    return Finding("confinement", "error", "AppArmor keeps libvirt from using specvm-qemu", fix)


def examine_supervisor() -> Iterator[Finding]:
    if not Path("/run/systemd/system").is_dir() or not shutil.which("systemctl"):
        return
    try:
        _output_of("systemctl", "is-active", "--quiet", _SUPERVISOR)
    except Error:
        problem = f"{_SUPERVISOR} does not run, and automatic failover needs it"
        yield Finding(
            "supervisor", "warning", problem, f"Run 'systemctl enable --now {_SUPERVISOR}'."
        )
    else:
        yield Finding("supervisor", "ok", f"{_SUPERVISOR} runs")


def examine_arbiter(name: str) -> Finding:
    try:
        open_arbiter(name).winner(str(uuid.uuid4()))
    except Error as error:
        problem = str(error).partition(". ")[0]
        return Finding("arbiter", "error", problem, "Check its name, and that both hosts reach it.")
    return Finding("arbiter", "ok", "it answers")
