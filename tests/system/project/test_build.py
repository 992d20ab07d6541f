# SPDX-License-Identifier: GPL-2.0-or-later
"""The build's scripts, on a toy QEMU tree and a release site in a local folder."""

import os
import shutil
import subprocess
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from lab.host import REPOSITORY, run
from lab.machines.vm import qemu_binary

pytestmark = pytest.mark.quick

PATCH = """\
Subject: [PATCH] Greet the world

Why it is needed.
---
diff --git a/main.c b/main.c
--- a/main.c
+++ b/main.c
@@ -1 +1 @@
-hello
+hello, world
"""


class Checkout:
    """A copy of scripts/ with a cache of its own."""

    def __init__(self, folder):
        self.root = folder / "checkout"
        self.series = self.root / "qemu-patches/series"
        self.series.mkdir(parents=True)
        shutil.copytree(REPOSITORY / "scripts", self.root / "scripts")
        self.cache = folder / "a cache"

    def sh(self, script, **variables):
        environment = {**os.environ, "SPECVM_CACHE": self.cache, "QEMU_SOURCE": "", **variables}
        options = {"capture_output": True, "text": True, "cwd": self.root, "env": environment}
        return subprocess.run(["bash", "-c", script], check=False, **options)


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def toy_qemu(folder, version="10.0.13"):
    tree = folder / f"qemu-{version}"
    tree.mkdir(parents=True)
    for name, text in {"VERSION": version, "configure": "", "main.c": "hello"}.items():
        (tree / name).write_text(text + "\n")
    return tree


def pack(tree):
    with tarfile.open(f"{tree}.tar.xz", "w:xz") as archive:
        archive.add(tree, tree.name)
    return Path(f"{tree}.tar.xz")


@pytest.fixture
def gpg():
    # Not under tmp_path, which can be too long for the agent's socket.
    with TemporaryDirectory() as home:
        yield lambda *words: run("gpg", "--homedir", home, "--batch", "--passphrase=", *words)
        run("gpgconf", "--homedir", home, "--kill", "gpg-agent")


def fetch_release(checkout, gpg, site, signer="release", expires="never", tamper=False):
    """The site offers two keys, of which the script trusts the one called "release"."""
    past = "--faked-system-time=20200101T000000!"
    for name in ("release", "stranger"):
        gpg(past, "--quick-generate-key", name, "ed25519", "sign", expires)
    keys = gpg("--with-colons", "--fingerprint", "release").splitlines()
    trusted = next(line.split(":")[9] for line in keys if line.startswith("fpr:"))
    tarball = pack(toy_qemu(site))
    gpg("--armor", "--output", site / "key", "--export")
    gpg(past, "--local-user", signer, "--detach-sign", tarball)
    if tamper:
        (site / "qemu-10.0.13/main.c").write_text("changed")
        pack(site / "qemu-10.0.13")
    script = """
        source scripts/qemu-source.sh
        debian_mirror() { :; }
        release=10.0.13 release_site=$SITE release_key=$SITE/key release_signer=$TRUSTED
        main
    """
    return checkout.sh(script, SITE=site.as_uri(), TRUSTED=trusted)


@pytest.mark.parametrize("expires", ["never", "1y"])
def test_signed_release_is_unpacked(checkout, gpg, tmp_path, expires):
    done = fetch_release(checkout, gpg, tmp_path / "site", expires=expires)
    assert done.returncode == 0, done.stderr
    assert Path(done.stdout.strip(), "main.c").read_text() == "hello\n"


@pytest.mark.parametrize("fault", [{"signer": "stranger"}, {"tamper": True}], ids=str)
def test_release_without_the_right_signature_is_discarded(checkout, gpg, tmp_path, fault):
    done = fetch_release(checkout, gpg, tmp_path / "site", **fault)
    assert done.returncode != 0
    assert "is not signed by QEMU's release key" in done.stderr
    assert [path.suffix for path in (checkout.cache / "source").iterdir()] == [".lock"]


@pytest.mark.parametrize("packed", [False, True], ids=["tree", "tarball"])
def test_qemu_source_is_used_if_it_is_of_the_right_series(checkout, tmp_path, packed):
    def offer(version):
        tree = toy_qemu(tmp_path / "my sources", version)
        return checkout.sh("scripts/qemu-source.sh", QEMU_SOURCE=pack(tree) if packed else tree)

    assert Path(offer("10.0.2").stdout.strip(), "VERSION").read_text() == "10.0.2\n"
    refused = offer("9.2.0")
    assert refused.returncode != 0
    assert "is QEMU 9.2.0, but the patches are for 10.0.x" in refused.stderr


def test_series_survives_import_and_export_and_gains_a_commit(checkout, tmp_path):
    (checkout.series / "0100-greet.patch").write_text(PATCH)
    script = """
        set -e
        scripts/series.sh import
        echo bye >>build/series/main.c
        git -C build/series -c user.name=test -c user.email=test@localhost \
            -c commit.gpgsign=false commit --all --message='Take leave'
        scripts/series.sh export
    """
    done = checkout.sh(script, QEMU_SOURCE=toy_qemu(tmp_path))
    assert done.returncode == 0, done.stderr
    assert (checkout.series / "0100-greet.patch").read_text() == PATCH
    assert (checkout.series / "0101-Take-leave.patch").read_text().endswith("\n+bye\n")


def test_qemu_finds_its_firmware_through_a_symlink(tmp_path):
    link = tmp_path / "qemu"
    link.symlink_to(qemu_binary().absolute())
    # A default machine loads the BIOS, a video BIOS and a NIC's boot ROM before it runs.
    command = [link, "-accel", "tcg", "-display", "none", "-S", "-monitor", "stdio"]
    done = subprocess.run(
        command, input="info roms\nquit\n", cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert "bios-256k.bin" in done.stdout
