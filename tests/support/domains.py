# SPDX-License-Identifier: GPL-2.0-or-later
"""What the tests of libvirt domains share."""

import secrets
from contextlib import contextmanager

import pytest

import specvm
from lab.host import LabError
from lab.hosts.libvirt_guest import AGENT_CHANNEL
from lab.hosts.libvirt_host import EMULATOR, IMAGES


def enable(guest, **options):
    """As `specvm enable` from another machine, with the lab's agent allowed."""
    options = {"allow": [AGENT_CHANNEL], "emulator": EMULATOR, "journal_size": 16 << 20} | options
    return specvm.enable(guest.name, uri=guest.host.uri, **options)


def settled_xml(guest):
    """libvirt reorders the controllers that it has added when it next reads the XML."""
    guest.host.virsh("define", "/dev/stdin", input=guest.xml())
    return guest.xml()


def edit(guest, old, new):
    """As `virsh edit`."""
    xml = guest.xml()
    assert old in xml
    guest.host.virsh("define", "/dev/stdin", input=xml.replace(old, new, 1))


def complaint(call, *arguments, **options):
    """What a command on a host said as it failed."""
    with pytest.raises(LabError) as failed:
        call(*arguments, **options)
    return str(failed.value).partition("\n")[2].strip()


def one_line_error(host, *words):
    done = host.attempt("specvm", *words)
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith("specvm: ")
    return line


def next_outcome(vm, timeout):
    """The next event of a speculation. libvirt may still be passing on those of the boot."""
    while not (event := vm.next_event(timeout)).name.startswith("SPECULATION_"):
        pass
    return event


def write_disk(guest, device="vda"):
    """Have the guest write and flush something new, and return that."""
    text = secrets.token_hex(8)
    guest.agent.run(f"echo {text} | dd of=/dev/{device} bs=4k conv=sync,fsync oflag=direct")
    return text


def read_disk(guest, device="vda"):
    return guest.agent.run(f"dd if=/dev/{device} bs=4k count=1 iflag=direct 2>&- | head -c 16")


def read_by_stock_tool(guest, image=None):
    """What qemu-img finds where `write_disk` wrote. LabError if it refuses the image."""
    copy = f"{guest.agent_socket}.sector"
    guest.host.run(
        "qemu-img", "dd", "-U", "bs=512", "count=1", f"if={image or guest.image}", f"of={copy}"
    )
    return guest.host.path(copy).read_bytes()[:16].decode()


def read_image(guest, image=None):
    """What the image holds there without its journal, even if it is flagged."""
    copy = f"{guest.agent_socket}.unflagged"
    data = bytearray(guest.host.path(image or guest.image).read_bytes())
    if data.startswith(b"QFI\xfb"):
        data[72] = 0
    guest.host.path(copy).write_bytes(data)
    return read_by_stock_tool(guest, copy)


@contextmanager
def images_pool(host):
    """virt-install leaves one of that name behind."""
    if "images" in host.virsh("pool-list", "--name").split():
        host.virsh("pool-refresh", "images")
        yield "images"
        return
    host.virsh("pool-create-as", "images", "dir", "--target", IMAGES)
    try:
        yield "images"
    finally:
        host.virsh("pool-destroy", "images")


@contextmanager
def without_hooks(host):
    """Meanwhile, nothing but a domain's start recovers its journal."""
    found = list(host.path("/etc/libvirt").glob("hooks/*.d/specvm-journal"))
    for hook in found:
        hook.chmod(0o644)
    try:
        yield
    finally:
        for hook in found:
            hook.chmod(0o755)


def crash_with_a_write_in_the_journal(guest, device="vda", image=None):
    """With no hook to recover it. Write-back follows after 5 s, which a busy host may let pass."""
    for _ in range(5):
        guest.start()
        written = write_disk(guest, device)
        with without_hooks(guest.host):
            guest.host.kill_qemu(guest.name)
        if read_image(guest, image) != written:
            return written
    pytest.fail("each write was in the image already")


def assert_rollback_works(guest):
    kept = write_disk(guest)
    with guest.connect() as vm, vm.speculate() as attempt:
        undone = write_disk(guest)
        assert read_disk(guest) == undone
        attempt.fail()
    assert read_disk(guest) == kept
