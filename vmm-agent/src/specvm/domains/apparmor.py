# SPDX-License-Identifier: GPL-2.0-or-later
"""Lets one domain's QEMU use its own journal and markers, and nobody else's.

libvirt confines each QEMU to the files that it finds in the domain's XML, and does not
look into <qemu:commandline>. Rules in its shared abstraction would open every journal to
every VM. So libvirt's hook for a starting domain runs this module, which adds rules to
that domain's own profile: the file that libvirt leaves to the administrator.

libvirtd waits for its hook, so nothing here may call it.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

from specvm.domains import offline
from specvm.domains.device_acl import DEVICE
from specvm.errors import Error
from specvm.locations import FORK_FOLDER_SUFFIX, MARKER_SUFFIX, REPLICA_SUFFIX
from specvm.virt.document import Element, fork_folder, parse
from specvm.virt.settings import read_settings

PROFILES = Path("/etc/apparmor.d/libvirt")

_BEGIN = "  # BEGIN specvm: written anew at each start\n"
_END = "  # END specvm\n"
_LABEL = re.compile(r"libvirt-[0-9a-f-]{36}")


def _literal(path: str | Path) -> str:
    """A path with nothing in it that AppArmor would take for a pattern or a quote."""
    plain = re.sub(rb"[^\w/.+-]", lambda found: b"\\x%02x" % found[0][0], os.fsencode(path))
    return plain.decode()


def rules(root: Element) -> list[str]:
    """What a speculative domain needs on top of libvirt's rules."""
    settings = read_settings(root)
    if settings is None:
        return []
    emulator = Path(root.findtext("devices/emulator") or "").resolve()
    images, journals = offline.image_files(root), offline.journal_paths(root)
    found = [
        f'"{_literal(emulator)}" rmix,',
        f'"{_literal(emulator.parent / "qemu-bundle")}/{{,**}}" r,',
        f'"{_literal(emulator.parent / "qemu-bundle")}/**/block-*.so" rm,',
        # The host's policy for TLS, which replication uses.
        "/etc/gnutls/config r,",
        # The state of replication lies beside the journal, and is replaced by renaming.
        *(
            f'"{_literal(each)}{{,{REPLICA_SUFFIX},{REPLICA_SUFFIX}.??????}}" rwk,'
            for each in journals
        ),
        *(f'"{_literal(each)}.{{history*,tpm*,scratch-??????}}" rwk,' for each in journals),
        *(f'"{_literal(image)}{MARKER_SUFFIX}" rw,' for image in images),
        # A folder is opened to flush it.
        *(f'"{_literal(each.parent).rstrip("/")}/" r,' for each in (*journals, *images)),
    ]
    if folder := fork_folder(root):
        # A parent hands over files that have lost their names, and so cannot be opened by them.
        found += [f'"{_literal(Path(folder).resolve())}/vl.??????" rwk,']
        found += ['"/**.scratch-??????" rwm,', f'"/**{FORK_FOLDER_SUFFIX}/vl.??????" rwm,']
        # Tells which pages a fork has changed.
        found += ["owner /proc/[0-9]*/pagemap r,"]
    if settings.uses_module:
        found.append(f'"{DEVICE}" rw,')
    return list(dict.fromkeys(found))


def with_rules(profile: str, lines: list[str]) -> str:
    """The text of a profile with these as our rules. The administrator's stay."""
    kept = re.sub(f"{re.escape(_BEGIN)}.*?{re.escape(_END)}", "", profile, flags=re.DOTALL)
    if not lines:
        return kept
    ends = [found.start() for found in re.finditer(r"^[ \t]*\}", kept, flags=re.MULTILINE)]
    if not ends:
        raise Error("the domain's AppArmor profile has no closing brace. Remove its file.")
    ours = _BEGIN + "".join(f"  {line}\n" for line in lines) + _END
    return kept[: ends[-1]] + ours + kept[ends[-1] :]


def confine(root: Element) -> None:
    """Update and reload the profile that libvirt has made for a starting domain, if any."""
    label = root.findtext("seclabel[@model='apparmor'][@type='dynamic']/label") or ""
    if not _LABEL.fullmatch(label):
        return
    path = PROFILES / label
    before = path.read_text()
    after = with_rules(before, rules(root))
    if after == before:
        return
    draft = path.with_name(f".{label}.new")
    draft.write_text(after)
    try:
        command = ["apparmor_parser", "--replace", "--skip-cache", str(draft)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise Error(f"cannot load {path}: {' '.join(done.stderr.split())}")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def run_hook() -> None:
    """libvirt gives the domain's XML on standard input."""
    confine(parse(sys.stdin.buffer.read()))
