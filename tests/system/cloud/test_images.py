# SPDX-License-Identifier: GPL-2.0-or-later
"""Which files `specvm run` takes, and the images that it writes itself."""

import bz2
import gzip
import json
import lzma
import os
import random
import re
import struct
import tarfile

import pytest

import specvm
from lab.host import run
from specvm.cloud import iso
from specvm.cloud.image import examine
from specvm.cloud.overlay import empty_overlay
from tests.system.cloud.disks import boot_sector_disk

pytestmark = pytest.mark.quick


def assert_refused(path, words):
    with pytest.raises(specvm.Error, match=re.escape(words)) as refusal:
        examine(path)
    assert str(path) in str(refusal.value)


@pytest.fixture
def raw(tmp_path):
    return boot_sector_disk(tmp_path / "disk.raw")


@pytest.mark.parametrize(
    "options",
    [
        "",
        "-c",
        "-o compat=0.10",
        "-o extended_l2=on",
        "-o cluster_size=512",
        "-c -o cluster_size=4k",
    ],
)
def test_qcow2_is_taken_whole_and_refused_when_truncated(raw, tmp_path, options):
    with raw.open("ab") as file:
        file.write(random.Random(0).randbytes(1 << 19).hex().encode() + b"x" * 512)
    path = tmp_path / "named like raw.img"
    run("qemu-img", "convert", "-O", "qcow2", *options.split(), raw, path)
    image = examine(path)
    assert (image.format, image.size) == ("qcow2", raw.stat().st_size)
    for length in (path.stat().st_size - 70_000, 300_000, 1000, 20):
        os.truncate(path, length)
        assert_refused(path, "is truncated")


@pytest.mark.parametrize(
    ("offset", "table"),
    [(446, struct.pack("<8xII", 48, 2000)), (512, struct.pack("<8s24xQ", b"EFI PART", 2047))],
    ids=["mbr", "gpt"],
)
def test_raw_disk_must_be_as_long_as_its_partition_table_says(raw, offset, table):
    with raw.open("r+b") as file:
        file.seek(offset)
        file.write(table)
    assert (examine(raw).format, examine(raw).size) == ("raw", 1 << 20)
    os.truncate(raw, (1 << 20) - 512)
    assert_refused(raw, "is truncated")


def test_image_that_names_another_file_is_refused(raw, tmp_path):
    path = tmp_path / "image.qcow2"
    run("qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", raw, path)
    assert_refused(path, "names a backing file")
    run("qemu-img", "create", "-f", "qcow2", "-o", f"data_file={tmp_path}/data", path, "1M")
    assert_refused(path, "names a data file")


def test_other_files_are_named_for_what_they_are(raw, tmp_path):
    path = tmp_path / "image.qcow2"
    for content, words in {
        lzma.compress(raw.read_bytes()): "xz -d",
        gzip.compress(raw.read_bytes()): "gzip -d",
        bz2.compress(raw.read_bytes()): "bzip2 -d",
        iso.volume("installer", {}): "ISO image",
        b"<!DOCTYPE html><title>302 Found</title>": "web page",
        b"": "is empty",
        b"some text": "neither qcow2 nor",
        b"QFI\xfb".ljust(512, b"\0"): "damaged header",
    }.items():
        path.write_bytes(content)
        assert_refused(path, words)
    with tarfile.open(path, "w") as archive:
        archive.add(raw, raw.name)
    assert_refused(path, "tar -xf")
    for format, name in {"vmdk": "VMDK", "vdi": "VDI", "vpc": "VHD"}.items():
        run("qemu-img", "create", "-f", format, path, "1M")
        assert_refused(path, name)
    os.mkfifo(tmp_path / "pipe")
    assert_refused(tmp_path / "pipe", "is not a file")
    assert_refused(tmp_path, "is not a file")
    assert_refused(tmp_path / "missing", "No such file")
    assert_refused("https://images.invalid/debian.qcow2", "is a URL")


@pytest.mark.parametrize("size", [1 << 20, 20 << 30, 64 << 40])
def test_overlay_is_a_sound_qcow2_image(raw, tmp_path, size):
    path = tmp_path / "overlay.qcow2"
    path.write_bytes(empty_overlay(raw.name, "raw", size))
    run("qemu-img", "check", path)
    info = json.loads(run("qemu-img", "info", "--output=json", path))
    assert (info["virtual-size"], info["backing-filename-format"]) == (size, "raw")
    run("qemu-io", "-r", "-c", "read -P 0x55 510 1", path)


def test_seed_has_the_label_that_cloud_init_looks_for(tmp_path):
    (path := tmp_path / "seed").write_bytes(iso.volume("cidata", {"user-data": b"#"}))
    found = run("/sbin/blkid", "--probe", "--output=export", path).split()
    assert {"LABEL=cidata", "TYPE=iso9660"} <= set(found)
