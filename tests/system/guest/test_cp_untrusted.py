# SPDX-License-Identifier: GPL-2.0-or-later
"""A guest whose tar lies cannot reach past the destination of a copy."""

import io
import tarfile

import pytest

import specvm
from specvm.guest.arrival import DEEPEST, LONGEST_HEADER, Arrival, BadArchiveError
from specvm.guest.tally import Tally
from tests.support.guests.served import served_guest
from tests.support.trees import names

pytestmark = pytest.mark.fresh(guest=served_guest)

FILE, FOLDER, LINK, TWIN = tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE


def archive(*entries):
    """Each is a name, a type and a link's target."""
    data = b""
    for name, kind, link in entries:
        entry = tarfile.TarInfo(str(name))
        entry.type, entry.linkname, entry.mode = kind, str(link), 0o6755
        data += entry.tobuf(tarfile.GNU_FORMAT)
    return data + bytes(1024)


def unpack(data, destination):
    tally = Tally(None)
    with Arrival(str(destination), "copy", True, tally) as arrival:
        arrival.unpack(io.BytesIO(data).read, 0o755, "/")
    return tally.result()


@pytest.fixture
def inside(tmp_path):
    """The destination. What is beside it must stay as it is."""
    (tmp_path / "secret").write_text("ours")
    (tmp_path / "inside").mkdir()
    yield tmp_path / "inside"
    assert names(tmp_path) == ["inside", "secret"]
    assert ((tmp_path / "secret").read_text(), (tmp_path / "secret").stat().st_nlink) == ("ours", 1)


@pytest.mark.parametrize("guarded", [True, False], ids=["guarded", "control"])
def test_name_from_a_real_guest_does_not_lead_outside(guest, inside, monkeypatch, guarded):
    guest.vm.run(["tee", "/tmp/lie"], input=archive(("../../../escaped", FILE, "")))
    monkeypatch.setattr("specvm.guest.download._PACK", "cat /tmp/lie")
    if guarded:
        with pytest.raises(specvm.CopyError, match="leads outside"):
            guest.vm.files.get("/mnt", inside)
        assert names(inside) == []
    else:
        monkeypatch.setattr(Arrival, "_place", lambda self, name: self._new / name)
        monkeypatch.setattr("pathlib.Path.relative_to", lambda *_: "")
        guest.vm.files.get("/mnt", inside)
        (inside.parent / "escaped").unlink()


@pytest.mark.parametrize(
    "entries",
    [
        [("{top}/secret", FILE, "")],
        [("a", FOLDER, ""), ("a/../../../../secret", FILE, "")],
        [("a", TWIN, "{top}/secret")],
        [("a", TWIN, "../../../secret")],
        [("a", LINK, "."), ("a/b", LINK, "..")],
        [("a", LINK, "b"), ("a", FILE, "")],
        [(".", LINK, "{top}"), (".", FILE, "")],
        [("/".join("a" * depth), FOLDER, "") for depth in range(1, DEEPEST + 2)],
        [("a" * 2 * LONGEST_HEADER, FILE, "")],
    ],
    ids=["absolute", "up", "twin", "twin up", "through", "over", "top", "deep", "long"],
)
def test_false_archive_is_refused_whole(inside, entries):
    top = inside.parent
    data = archive(*((a.format(top=top), kind, b.format(top=top)) for a, kind, b in entries))
    with pytest.raises((BadArchiveError, FileExistsError)):
        unpack(data, inside)
    assert names(inside) == []


def test_no_link_leads_outside_and_no_file_is_setuid(inside):
    data = archive(
        ("sub", FOLDER, ""),
        ("file", FILE, ""),
        ("sub/top", LINK, ".."),
        ("chain", LINK, "sub/top/.."),
        ("moved", TWIN, "sub/top"),
        ("sub/far", LINK, "../.."),
        ("root", LINK, "/"),
    )
    assert list(unpack(data, inside).skipped) == ["/chain", "/moved", "/sub/far", "/root"]
    assert (inside / "copy/sub/top").resolve() == inside / "copy"
    assert (inside / "copy/file").stat().st_mode & 0o7777 == 0o755


def test_link_that_is_there_already_is_not_followed(inside):
    (inside / "copy").mkdir(0o700)
    (inside / "copy/file").symlink_to("../../secret")
    (inside / "copy/folder").symlink_to("../..")
    with pytest.raises(NotADirectoryError):
        unpack(archive(("folder", FOLDER, ""), ("folder/secret", FILE, "")), inside)
    unpack(archive(("file", FILE, "")), inside)
    assert not (inside / "copy/file").is_symlink()
    assert (inside / "copy").stat().st_mode & 0o777 == 0o700
