# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm cp` and `VM.files`."""

import random
import shlex
import threading
import tracemalloc

import pytest

import specvm
from specvm.verify import Secrets
from tests.support.guests.commanded import restart_agent
from tests.support.guests.served import served_guest
from tests.support.guests.verified import new_word
from tests.support.observe import open_ids
from tests.support.specvm_command import assert_fails, command
from tests.support.trees import ODD, assert_round_trip, names

pytestmark = pytest.mark.fresh(guest=served_guest)

MIB = 1 << 20


def test_folder_goes_in_and_comes_back_the_same(guest, tmp_path):
    assert_round_trip(tmp_path, guest.vm.spare_qmp)
    listing = guest.vm.agent.run(f"cd /tmp/{shlex.quote(ODD)}; stat -c '%a %u %s' random")
    assert (listing, guest.leftovers()) == ("666 0 300000", "")


@pytest.mark.thorough
def test_agent_that_only_runs_commands_is_enough(guest, tmp_path):
    restart_agent(guest.vm, "guest-file-open")
    assert_round_trip(tmp_path, guest.vm.spare_qmp)


@pytest.mark.thorough
def test_through_libvirt(domain, tmp_path):
    assert_round_trip(tmp_path, domain.name, "-c", domain.host.uri)
    data = random.Random(2).randbytes(5 * MIB)
    (tmp_path / "large").write_bytes(data)
    with domain.connect() as vm, vm.speculate() as attempt:
        vm.files.put(tmp_path / "large", "/tmp")
        vm.files.get("/tmp/large", tmp_path / "again")
        attempt.fail()
    assert (tmp_path / "again").read_bytes() == data
    assert "large" not in domain.agent.run("ls /tmp")


@pytest.mark.thorough
def test_targets_are_chosen_and_merged_as_by_cp(guest, tmp_path):
    files, run = guest.vm.files, guest.vm.agent.run
    (tmp_path / "d").mkdir()
    (tmp_path / "d/f").write_text("new")
    (tmp_path / "d/f").chmod(0o4750)
    run("mkdir -p /x/d; cd /x; echo old >d/f; echo kept >d/g; chown db:ann d/f; ln -s d/g link")
    files.put(tmp_path / "d", "x")
    assert run("cd /x/d; cat g f; stat -c ' %a %u:%g' f") == "kept\nnew 750 70:1000"
    files.put(f"{tmp_path}/d/.", "/x")
    files.put(tmp_path / "d/f", "/x/link")
    assert run("cd /x; cat f d/g; readlink link") == "newnewd/g"

    (tmp_path / "d/own").touch()
    files.get("/x/d/", tmp_path)
    files.get("/proc/version", tmp_path / "d")
    assert names(tmp_path / "d") == ["f", "g", "own", "version"]
    assert (tmp_path / "d/version").read_text().startswith("Linux")


def test_copy_inside_a_speculation_shares_its_fate(guest, tmp_path):
    vm, path = guest.vm, tmp_path / "file"
    path.write_text("data")
    with vm.speculate() as attempt:
        vm.files.put(path, "/tmp")
        vm.files.get("/tmp/file", tmp_path / "seen")
        attempt.fail()
    assert ((tmp_path / "seen").read_text(), guest.has("/tmp/file")) == ("data", False)
    with pytest.raises(specvm.GuestError, match="rolled back during the copy"), vm.speculate():
        vm.files.put(path, "/tmp", progress=lambda _: vm.fail(*open_ids(vm)))
    assert (guest.has("/tmp/file"), guest.leftovers()) == (False, "")
    with vm.speculate():
        vm.files.put(path, "/tmp")
    assert guest.has("/tmp/file")


def test_failed_copy_leaves_the_old_file_whole(guest, tmp_path, monkeypatch):
    monkeypatch.setattr("specvm.guest.session._GRACE", 60)
    files, run, path = guest.vm.files, guest.vm.agent.run, tmp_path / "file"
    path.write_bytes(bytes(3 * MIB))
    run("mount -t tmpfs -o size=2560k none /mnt; echo old >/mnt/file")
    with pytest.raises(specvm.CopyError, match="No space left"):
        files.put(path, "/mnt")
    assert run("cat /mnt/file; ls -A /mnt") == "old\nfile"

    run("head -c 3000000 /dev/zero >/tmp/file")
    path.write_text("old")
    cancel = threading.Event()
    with pytest.raises(specvm.GuestError, match="cancelled"):
        files.get("/tmp/file", path, cancel=cancel, progress=lambda _: cancel.set())
    assert (path.read_text(), names(tmp_path), guest.leftovers()) == ("old", ["file"], "")
    files.get("/proc/version", path)
    assert path.read_text() != "old"


@pytest.mark.thorough
def test_links_that_lead_out_and_devices_are_left_out(guest, tmp_path):
    guest.vm.agent.run(
        "mkdir /x; cd /x; echo a >a; ln a twin; ln -s a in; ln -s /etc abs; ln -s .. up; mkfifo p"
    )
    done = command("cp", f"{guest.vm.spare_qmp}:/x", tmp_path)
    assert (done.returncode, names(tmp_path / "x")) == (0, ["a", "in", "twin"])
    assert all(f"left out /x/{name}: " in done.stderr for name in ("abs", "up", "p"))


@pytest.mark.thorough
def test_what_is_in_the_way_or_missing_is_named(guest, tmp_path):
    files = guest.vm.files
    (tmp_path / "d/z").mkdir(parents=True)
    (tmp_path / "d/a").write_text("ours")
    guest.vm.agent.run("mkdir -p /x/d; echo theirs >/x/d/a; touch /x/d/z")
    for copy, source, destination, words in [
        (files.put, tmp_path / "none", "/x", "none: No such file"),
        (files.put, tmp_path / "d/a", "/none/", "no folder /none/"),
        (files.put, tmp_path / "d/a", "/dev/null", "/dev/null is not a file"),
        (files.put, tmp_path / "d", "/x", "/x/d/z is not a folder"),
        (files.get, "/none", tmp_path, "no such file"),
        (files.get, "/dev/zero", tmp_path, "neither a file nor a folder"),
        (files.get, "/proc/self/mem", tmp_path, "Input/output error"),
        (files.get, "/x/d/a", f"{tmp_path}/none/", "No such file"),
        (files.get, "/x/d", tmp_path, "d/z: Is a directory"),
    ]:
        with pytest.raises(specvm.CopyError, match=words):
            copy(source, destination)
    assert (guest.vm.agent.run("cat /x/d/a"), guest.leftovers()) == ("theirs", "")
    assert ((tmp_path / "d/a").read_text(), names(tmp_path)) == ("ours", ["d"])
    several = ["cp", tmp_path / "d/a", tmp_path / "d/z", f"{guest.vm.spare_qmp}:/x/d/a"]
    assert_fails(command(*several), 1, "no folder")
    restart_agent(guest.vm, "guest-exec")
    assert_fails(command("cp", f"{guest.vm.spare_qmp}:/x", tmp_path), 1, "guest-exec")


@pytest.mark.thorough
def test_verifier_sees_what_is_copied_out(guest, tmp_path):
    word, out = new_word(), tmp_path / "out"
    guest.vm.agent.run(f"mkdir /x /y; echo harmless >/x/file; echo {word} >/y/file")
    settings = {"workers": 1, "hold": 0.1, "exempt": ["agent"], "evidence": tmp_path}
    with guest.vm.verify([Secrets({"it": word.encode()})], **settings):
        assert command("cp", f"{guest.vm.spare_qmp}:/x", out).returncode == 0
        done = command("cp", f"{guest.vm.spare_qmp}:/y/.", out)
    assert_fails(done, 1, "a verifier's finding")
    assert (names(out), (out / "file").read_text()) == (["file"], "harmless\n")


@pytest.mark.thorough
def test_large_file_takes_little_memory_on_either_side(guest, tmp_path):
    size, path = 40 * MIB, tmp_path / "large"
    path.write_bytes(random.Random(3).randbytes(1000) * (size // 1000))
    # Neither side has room for a second copy.
    guest.vm.agent.run("mount -t tmpfs -o size=44M none /mnt; mount -t tmpfs -o size=3M none /run")
    tracemalloc.start()
    try:
        guest.vm.files.put(path, "/mnt")
        guest.vm.files.get("/mnt/large", tmp_path / "back")
        assert tracemalloc.get_traced_memory()[1] < size / 2
    finally:
        tracemalloc.stop()
    assert (tmp_path / "back").read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        ("a ./b:c", "neither side"),
        ("one:a two:b", "from one guest"),
        ("a one:b c", "from one guest"),
        ("one:a", "Missing argument"),
    ],
)
def test_wrong_usage(arguments, word):
    assert_fails(command("cp", *arguments.split()), 2, word)
