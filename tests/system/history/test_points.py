# SPDX-License-Identifier: GPL-2.0-or-later
"""Names, retention and space of restore points, and what is refused."""

import errno
import json
import os
import random
import subprocess
import unicodedata

import pytest

import specvm
from lab.host import LabError, run, wait_for
from lab.machines.devices import Args, Disk
from lab.storage.luks import create_encrypted_image, secret_object
from tests.support.guests.historic import DISK_BYTES, MIB, PAGE, point_names
from tests.support.observe import open_ids, refusal, run_state
from tests.support.specvm_command import SPECVM, assert_fails, command, output


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def fill_ram(root, pages, seed=0):
    data = noise(pages * PAGE, seed)
    for at in range(0, len(data), 16 * PAGE):
        root.store(at // PAGE, data[at : at + 16 * PAGE])


def fill_disk(root, disk, seed):
    data = noise(DISK_BYTES, seed)
    for at in range(0, DISK_BYTES, 8 * PAGE):
        root.write(disk, at, data[at : at + 8 * PAGE])
    root.flush()


def assert_refused_without_a_change(root, name, *words):
    before, names = root.contents(), point_names(root.vm)
    reason = refusal(root.vm.rewind, name)
    for word in words:
        assert word in reason
    root.assert_is(before)
    assert (point_names(root.vm), run_state(root.vm)) == (names, "running")


@pytest.mark.quick
def test_commands_keep_list_rewind_undo_and_forget(root):
    domain = root.vm.spare_qmp
    assert "No restore points" in output("history", domain)
    assert_fails(command("undo", domain), 1, "no try has committed")
    first = root.contents()
    assert (
        output("keep", domain, "before <it>, & 'all'", "--note", "a\nb") == "before <it>, & 'all'\n"
    )
    root.change(random.Random(0))
    second = root.contents()
    by_time = output("keep", domain).strip()
    assert by_time in output("history", domain)

    assert "is kept as 'before-rewind-" in output("rewind", domain, "before <it>, & 'all'")
    root.assert_is(first)
    output("undo", domain)
    root.assert_is(second)
    output("undo", domain)
    assert root.read_disks() == list(first.disks)

    output("forget", domain, by_time)
    listed = json.loads(output("history", domain, "--json"))
    assert [each["kind"] for each in listed["points"]] == ["keep", "rewind", "rewind", "rewind"]
    assert 0 < listed["size"] < listed["limit"]
    assert_fails(command("rewind", domain, by_time), 1, "no point of that name")
    assert_fails(command("forget", domain), 2, "--all")
    output("forget", domain, "--all")
    assert not any(each.exists() for each in root.files)


def test_names_that_would_mislead_are_refused(root):
    root.vm.keep(unicodedata.normalize("NFD", "été"))
    assert "has that name" in refusal(root.vm.keep, " été\r\n")
    assert "automatic" in refusal(root.vm.keep, "before-try-7")
    assert "128 bytes" in refusal(root.vm.keep, "x" * 129)
    assert "visible" in refusal(root.vm.keep, "a\x1b[2Jb")
    assert_fails(command("keep", root.vm.spare_qmp, " "), 2, "needs a name")
    root.vm.rewind("été")
    root.vm.keep("noted", note="é" * 600)
    assert root.vm.history().points[-1].note == "é" * 512
    assert "1000" in refusal(root.vm.keep_every, 60, count=1001)


@pytest.mark.thorough
def test_vm_can_have_a_thousand_named_points(root):
    first = root.keep("0")
    for number in range(1, 1000):
        root.store(number, noise(PAGE, number))
        root.write(0, number * 512, noise(512, number))
        root.vm.keep(str(number))
    assert "1000 named points" in refusal(root.vm.keep, "one more")
    root.restart()
    root.vm.rewind("0")
    root.assert_is(first)


def test_point_never_holds_what_may_yet_be_undone(root):
    before = root.keep("before")
    with root.vm.speculate() as attempt:
        root.change(random.Random(0))
        assert "is open" in refusal(root.vm.keep, "within")
        assert "is open" in refusal(root.vm.rewind, "before")
        assert open_ids(root.vm) == [attempt.id]
        attempt.keep_beginning()()
    root.vm.undo()
    root.assert_is(before)


def test_only_the_last_automatic_points_stay(root):
    root.vm.keep("named")
    made = []
    for _ in range(7):
        with root.vm.speculate() as attempt:
            made.append(attempt.keep_beginning()())
    wait_for(lambda: point_names(root.vm) == ["named", *made[-5:]], "the oldest to go")


def test_periodic_points_go_on_after_a_restart(root):
    output("keep", root.vm.spare_qmp, "--every", "1s", "--retain", "2")
    (first,) = point_names(root.vm)
    root.restart()

    def has_moved_on():
        root.guest.step(1.1)
        names = point_names(root.vm)
        return len(names) == 2 and first not in names

    wait_for(has_moved_on, "two new points")
    output("keep", root.vm.spare_qmp, "--every", "off")
    assert root.vm.history().schedule is None
    assert len(point_names(root.vm)) >= 2


def test_point_takes_space_for_new_pages_only(root):
    def size_of_next(name):
        root.vm.keep(name)
        return root.vm.history().points[-1].size

    fill_ram(root, 2000)
    assert size_of_next("all") > 2000 * PAGE
    fill_ram(root, 1000, seed=1)
    assert 1000 * PAGE < size_of_next("half") < 1050 * PAGE
    fill_ram(root, 1000)
    assert size_of_next("as at first") < 50 * PAGE
    root.vm.forget("half")
    wait_for(lambda: root.files[0].stat().st_blocks * 512 < 2400 * PAGE, "its space to be free")


def test_limit_fails_a_keep_but_never_the_guest(make):
    root = make(history_limit=5 * MIB).start()
    fill_disk(root, 0, seed=0)
    fill_disk(root, 1, seed=1)
    fill_ram(root, 500, seed=9)
    first = root.keep("first")
    fill_ram(root, 2000)
    assert "history-limit" in refusal(root.vm.keep, "too large")
    root.guest.ram.dirty(2000)
    root.vm.rewind("first")
    root.assert_is(first)

    fill_disk(root, 0, seed=2)
    fill_disk(root, 1, seed=3)
    root.restart()
    assert root.vm.history().size <= 5.5 * MIB
    assert_refused_without_a_change(root, "first", "lost", "history-limit")
    assert "LOST" in output("history", root.vm.spare_qmp)


@pytest.mark.parametrize("fault", ["nearly full", "full", "sync"])
def test_storage_that_fails_a_keep_leaves_guest_and_points(make, storage, fault):
    root = make(on=storage).start()
    root.change(random.Random(0))
    first = root.keep("first")
    with root.vm.speculate() as attempt:
        undo = attempt.keep_beginning()()
    fill_ram(root, 500)
    if fault == "nearly full":
        storage.set_free_space(MIB)
    elif fault == "full":
        storage.fail_writes(errno.ENOSPC, "*.history*")
    else:
        storage.fail_syncs(errno.EIO, "*.history*")
    assert ("Input/output" if fault == "sync" else "no space") in refusal(root.vm.keep, "second")
    assert_refused_without_a_change(root, "first", "present has to be kept")
    assert root.vm.history().undo == undo

    storage.mend()
    storage.set_free_space(1 << 40)
    storage.evict()
    second = root.keep("second")
    for name, contents in (("first", first), ("second", second)):
        root.vm.rewind(name)
        root.assert_is(contents)


def test_guest_writes_on_when_old_blocks_find_no_room(make, storage):
    root = make(on=storage).start()
    fill_disk(root, 0, seed=0)
    root.vm.keep("first")
    storage.fail_writes(errno.ENOSPC, "*.history")
    fill_disk(root, 0, seed=1)
    wait_for(lambda: root.vm.history().points[0].problem, "the point to be given up")
    root.restart()
    assert_refused_without_a_change(root, "first", "lost", "full")


def test_damaged_block_is_refused(root):
    fill_ram(root, 500)
    root.vm.keep("first")
    root.guest.ram.dirty(500)
    root.change(random.Random(0))
    root.flush()
    second = root.keep("second")
    root.vm.quit()
    data = bytearray(root.files[0].read_bytes())
    data[data.index(noise(500 * PAGE)[400 * PAGE :][:64])] ^= 1
    root.files[0].write_bytes(data)
    root.start()
    assert_refused_without_a_change(root, "first", "damaged")
    assert "damaged" in refusal(root.vm.fork, "first")
    root.vm.rewind("second")
    root.assert_is(second)


@pytest.mark.parametrize("damage", ["start", "middle", "cut", "gone"])
def test_damaged_index_never_gives_a_wrong_state(root, damage):
    kept = {}
    for seed in range(3):
        root.change(random.Random(seed))
        kept[str(seed)] = root.keep(str(seed))
    fill_disk(root, 0, seed=0)
    root.vm.quit()
    index = root.files[1]
    data = bytearray(index.read_bytes().rstrip(b"\0"))
    if damage == "gone":
        index.unlink()
    elif damage == "cut":
        index.write_bytes(data[:-3000])
    else:
        data[20 if damage == "start" else len(data) // 2] ^= 1
        index.write_bytes(data)
    root.start()
    for name, contents in kept.items():
        before = root.contents()
        try:
            root.vm.rewind(name)
        except specvm.CommandError as error:
            print(error)
            root.assert_is(before)
        else:
            root.assert_is(contents)
    root.vm.forget_all()
    root.vm.keep("new")


@pytest.mark.parametrize("change", ["none", "ram", "device", "raw", "qcow2", "size"])
def test_point_that_no_longer_fits_is_refused(root, change):
    root.change(random.Random(0))
    first = root.keep("first")
    root.vm.quit()
    if change == "ram":
        root.memory_mib *= 2
    elif change == "device":
        root.devices.append(Args(["-device", "virtio-rng-pci"]))
    elif change == "size":
        run("qemu-img", "resize", "-f", "raw", root.images[0], "2M")
    elif change != "none":
        disk = change == "qcow2"
        run("qemu-io", "-f", change, "-c", "write -P 7 700k 1k", root.images[disk])
        root.disks[disk][700 << 10 : 701 << 10] = b"\7" * 1024
    root.start()
    if change == "none":
        root.vm.rewind("first")
        root.assert_is(first)
    else:
        cause = {"ram": "pc.ram", "device": "rng"}.get(change, "no longer fits")
        assert_refused_without_a_change(root, "first", cause)


@pytest.mark.parametrize("encrypted", [True, False], ids=["encrypted", "control"])
def test_points_of_an_encrypted_vm_are_encrypted(make, tmp_path, encrypted):
    image = create_encrypted_image(tmp_path / "secret.qcow2", 1, "qcow2", "sesame")
    node = {"encrypt": {"format": "luks", "key-secret": "key"}}
    more = [Args(secret_object("sesame")), Disk("secret", image, "qcow2", node=node)]
    root = make(*(more if encrypted else [])).start()
    in_ram, on_disk = noise(PAGE, 1), noise(PAGE, 2)
    root.store(0, in_ram)
    root.write(-1, 0, on_disk)
    first = root.keep("a telling name")
    root.write(-1, 0, bytes(PAGE))
    root.restart()

    stored = b"".join(each.read_bytes() for each in root.files)
    for plain in (in_ram[:64], on_disk[:64], b"a telling name"):
        assert (plain in stored) != encrypted
    assert root.vm.history().encrypted == encrypted
    root.fork(root, "a telling name").assert_is(first)
    root.vm.rewind("a telling name")
    root.assert_is(first)
    if encrypted:
        export = ("export", root.vm.spare_qmp, "a telling name", tmp_path / "copy")
        export += ("--disk", "secret-device")
        assert_fails(command(*export), 1, "--passphrase-file")
        (tmp_path / "key").write_text("other\r\n")
        output(*export, "--passphrase-file", tmp_path / "key")
        source = f"driver=qcow2,file.filename={tmp_path}/copy,encrypt.key-secret=key"
        run(
            "qemu-img", "convert", *secret_object("other"), "--image-opts", source, tmp_path / "raw"
        )
        assert (tmp_path / "raw").read_bytes() == first.disks[-1]


def test_export_has_the_disks_of_then_while_the_guest_writes_on(root, tmp_path):
    def read(source):
        run("qemu-img", "convert", source, tmp_path / "read")
        return (tmp_path / "read").read_bytes()

    fill_disk(root, 1, seed=0)
    root.change(random.Random(0))
    first = root.keep("first")
    root.change(random.Random(1))
    export = ("export", root.vm.spare_qmp, "first", tmp_path / "copy")
    assert_fails(command(*export), 1, "qcow2-device, raw-device")
    output(*export, "--disk", "qcow2-device")
    assert read(tmp_path / "copy") == first.disks[1]
    assert_fails(command(*export, "--disk", "raw-device"), 1, "exists")

    with root.vm.serve("first", tmp_path / "nbd") as uris:
        fill_disk(root, 1, seed=1)
        assert "export" in refusal(root.vm.forget, "first")
        assert "export" in refusal(root.vm.forget_all)
        assert (read(uris["raw-device"]), read(uris["qcow2-device"])) == first.disks
    assert not (tmp_path / "nbd").exists()


def test_export_fails_once_nothing_guards_its_point(root, tmp_path):
    root.vm.keep("first")
    with root.vm.serve("first", tmp_path / "nbd") as uris:
        read = ("qemu-io", "-r", "-f", "raw", "-c", "read 0 4k", uris["raw-device"])
        run(*read)
        root.files[1].unlink()
        root.vm.keep("in a new file")
        with pytest.raises(LabError, match="exited with 1"):
            run(*read)


def test_killed_export_lets_go_of_its_point(root, tmp_path):
    root.vm.keep("first")
    words = [SPECVM, "export", root.vm.spare_qmp, "first", tmp_path / "nbd", "--nbd"]
    environment = os.environ | {"TMPDIR": str(root.vm.folder)}
    with subprocess.Popen(words, stdout=subprocess.PIPE, env=environment) as export:
        assert export.stdout.readline().startswith(b"nbd+unix:")
        export.kill()
    wait_for(lambda: not command("forget", root.vm.spare_qmp, "first").returncode, "its end")
