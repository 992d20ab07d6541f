# SPDX-License-Identifier: GPL-2.0-or-later
"""`make install`, the .deb and the wheel: each does the main job away from the checkout."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from lab.host import REPOSITORY, run
from specvm.cli import cli
from tests.support.guests.commanded import commanded_guest
from tests.support.installing import installed, make

_SUDO = ["sudo"] if os.geteuid() else []


def away(*words):
    """Run a program to which the checkout is an empty folder."""
    hide = ["unshare", "--map-root-user", "--mount", "sh", "-ec", 'mount -t tmpfs none "$0"; "$@"']
    options = {"cwd": "/", "env": {"PATH": "/usr/bin:/bin"}, "capture_output": True, "text": True}
    return subprocess.run([*hide, REPOSITORY, *words], check=False, **options)


def assert_does_the_main_job(specvm, guest):
    def attempt(script):
        return away(specvm, "try", guest.vm.spare_qmp, "--", "sh", "-c", script)

    guest.vm.agent.run("rm -f /tmp/kept")
    wrecked = attempt("echo wrecking; rm -r /bin; exit 5")
    assert (wrecked.returncode, wrecked.stdout) == (5, "wrecking\n"), wrecked.stderr
    assert attempt("touch /tmp/kept").returncode == 0
    assert guest.has("/tmp/kept")


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Staged in a DESTDIR, and then moved to its PREFIX as a package manager would."""
    top = tmp_path_factory.mktemp("install")
    prefix, stage = top / "my tools, v1", top / "a stage"
    installed(PREFIX=prefix, DESTDIR=stage)
    assert not prefix.exists()
    (stage / prefix.relative_to("/")).rename(prefix)
    assert not files_in(stage)
    return prefix


@pytest.mark.guest
def test_installed_tree_does_the_main_job(prefix):
    qemu = prefix / "bin/specvm-qemu"
    assert f"{prefix}/lib/specvm/qemu-bundle" in away(qemu, "-L", "help").stdout
    doctor = away(prefix / "bin/specvm", "doctor", "-c", "test:///default").stdout
    assert f"ok       emulator:     {qemu}" in doctor
    assert "does not run QEMU" in doctor
    assert away(prefix / "bin/specvm", "--version").stdout.startswith("specvm, version")
    assert "specvm_up" in away(prefix / "bin/specvm", "metrics", "./none").stdout
    resolver = "http:origin=http://127.0.0.1:1"
    assert (
        "cannot connect"
        in away(prefix / "bin/specvm", "predict", "./none", "--with", resolver).stderr
    )
    with commanded_guest(qemu=qemu) as guest:
        assert_does_the_main_job(prefix / "bin/specvm", guest)
        assert "EPOCH AGE" in away(prefix / "bin/specvm", "top", guest.vm.spare_qmp, "-n1").stdout


def test_every_file_is_specvms_own_and_knows_only_its_prefix(prefix):
    for name in files_in(prefix):
        assert "specvm" in name
        assert (prefix / name).stat().st_mode & 0o026 == 0o004
        if not name.endswith(("specvm-qemu", ".so")):
            content = (prefix / name).read_bytes()
            assert b"a stage" not in content, name
            assert not re.search(rb"@(BINDIR|LIBDIR|DATADIR|PYTHON|VERSION)@", content), name


def test_units_are_valid(prefix):
    units = sorted((prefix / "lib/systemd/system").glob("*.service"))
    assert [unit.name for unit in units] == [
        f"specvm-{name}.service" for name in ("evacuate", "metrics", "supervisor")
    ]
    words = ["systemd-analyze", "verify", "--man=no", "--recursive-errors=no", *units]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "specvm" not in done.stderr


def test_man_pages_have_every_command(prefix):
    def page(name):
        words = ["groff", "-man", "-ww", "-Tascii", "-P-cbou", prefix / "share/man/man1" / name]
        done = subprocess.run(words, capture_output=True, text=True, check=True)
        assert done.stderr == ""
        return done.stdout

    text = page("specvm.1")
    for name in cli.list_commands(None):
        assert (f"specvm {name} " in text) != cli.commands[name].hidden
    assert "--deadline DURATION" in text
    assert "xsync=on" in page("specvm-qemu.1")


def test_second_install_and_uninstall_leave_only_what_is_not_ours(tmp_path):
    theirs = tmp_path / "bin/qemu-system-x86_64"
    stale = tmp_path / "lib/specvm/python/specvm/old.py"
    for path in (theirs, stale):
        path.parent.mkdir(parents=True)
        path.touch()
    installed(PREFIX="/", DESTDIR=tmp_path)
    assert not stale.exists()
    assert make("uninstall", PREFIX="/", DESTDIR=tmp_path).returncode == 0
    assert files_in(tmp_path) == {"bin/qemu-system-x86_64"}
    assert "is not installed" in make("uninstall", PREFIX="/", DESTDIR=tmp_path).stderr


@pytest.mark.parametrize("prefix", ["relative", '/opt/"quoted"'])
def test_prefix_that_cannot_work_is_refused(tmp_path, prefix):
    done = make("install", PREFIX=prefix, DESTDIR=f"{tmp_path}/")
    assert done.returncode
    assert "Give an absolute path" in done.stderr
    assert not list(tmp_path.iterdir())


# The machine's own system takes the package, under a layer that is thrown away.
_TRY_PACKAGE = """
    mount -t tmpfs scratch "$1"; cd "$1"; mkdir upper work root
    mount -t overlay -o lowerdir=/,upperdir=upper,workdir=work root root
    mount -t tmpfs run root/run; mount -t proc proc root/proc
    touch root/dev/null root/run/specvm.deb; mount --bind /dev/null root/dev/null
    mount --bind "$2" root/run/specvm.deb
    mkdir -p "root$3"; mount --bind "$3" "root$3"
    exec chroot root sh -ec "$4" sh "$3"
"""
_USE_PACKAGE = """
    cd /
    mkdir -p /etc/apparmor.d/local; echo '/srv/** r,' >/etc/apparmor.d/local/usr.sbin.libvirtd
    for time in first again; do dpkg --no-triggers --install /run/specvm.deb; done
    dpkg --verify specvm qemu-system-x86 | { ! grep -v /usr/share/; }
    test "$(grep -c specvm /etc/apparmor.d/local/usr.sbin.libvirtd)" = 1
    test -x /etc/libvirt/hooks/qemu.d/specvm
    for kind in qemu daemon; do
        grep -q ' /usr/bin/specvm ' /etc/libvirt/hooks/$kind.d/specvm-journal
    done
    test -L /etc/systemd/system/multi-user.target.wants/specvm-supervisor.service
    test -L /etc/systemd/system/multi-user.target.wants/specvm-evacuate.service
    test -f /usr/share/specvm/prometheus/alerts.yml
    test ! -e /etc/systemd/system/multi-user.target.wants/specvm-metrics.service
    echo quit | specvm-qemu -accel tcg -S -display none -object speculation,id=spec -monitor stdio
    specvm try "$1/spare-qmp.sock" --dry-run -- sh -c 'rm -r /bin; echo "tried $((6 * 7))"'
    dpkg --no-triggers --purge specvm
    test "$(cat /etc/apparmor.d/local/usr.sbin.libvirtd)" = '/srv/** r,'
    find /etc/libvirt /etc/systemd /usr/bin /usr/lib -maxdepth 3 -name '*specvm*' | { ! grep .; }
"""


@pytest.mark.thorough
def test_package_installs_works_and_goes_without_a_trace(start_guest, tmp_path):
    guest = start_guest(commanded_guest)
    run(REPOSITORY / "packaging/build-deb.sh", tmp_path)
    (package,) = tmp_path.glob("specvm_*_amd64.deb")
    depends = run("dpkg-deb", "--field", package, "Depends")
    assert all(name in depends for name in ("libvirt0", "libspice-server1", "python3."))
    recommends, files = (
        run("dpkg-deb", *words) for words in (["-f", package, "Recommends"], ["-c", package])
    )
    for driver in ("rbd", "iscsi"):
        assert (f"lib{driver}" in recommends, f"lib{driver}" in depends) == (True, False)
        assert f"/block-{driver}.so" in files
    (tmp_path / "scratch").mkdir()
    script = ["sh", "-ec", _TRY_PACKAGE, "sh", tmp_path / "scratch", package, guest.vm.folder]
    clean = ["env", "-i", "PATH=/usr/sbin:/usr/bin:/sbin:/bin"]
    assert "tried 42" in run(*_SUDO, *clean, "unshare", "--mount", *script, _USE_PACKAGE)
    assert guest.has("/bin/sh")


_INSTALL_AND_REMOVE = """
    export HOME=/root
    make --silent --old-file=all --directory="$1" install PREFIX=/opt/tools
    /usr/lib/ocf/resource.d/specvm/domain meta-data
    make --silent --directory="$1" uninstall PREFIX=/opt/tools
    find /usr/lib/ocf /opt/tools -name '*specvm*' | { ! grep .; }
"""


@pytest.mark.thorough
def test_agent_of_any_prefix_is_where_pacemaker_looks(tmp_path):
    script = ["sh", "-ec", _TRY_PACKAGE, "sh", tmp_path, REPOSITORY / "Makefile", REPOSITORY]
    clean = ["env", "-i", "PATH=/usr/sbin:/usr/bin:/sbin:/bin"]
    shown = run(*_SUDO, *clean, "unshare", "--mount", *script, _INSTALL_AND_REMOVE)
    assert '<resource-agent name="domain"' in shown


@pytest.mark.downloads
@pytest.mark.thorough
def test_python_package_installs_from_a_wheel_and_from_git(start_guest, tmp_path):
    guest = start_guest(commanded_guest)
    venv, source = tmp_path / "venv", tmp_path / "source"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python3", "--quiet"]
    assert make("wheel").returncode == 0
    run(*pip, "install", "--no-compile", *(REPOSITORY / "build/dist").glob("specvm-*.whl"))
    assert_does_the_main_job(venv / "bin/specvm", guest)

    run(*pip, "uninstall", "--yes", "specvm")
    shutil.copytree(REPOSITORY / "vmm-agent", source / "vmm-agent")
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "-c", "commit.gpgsign=false", "commit", "--message=All")
    run(*pip, "install", f"git+{source.as_uri()}#subdirectory=vmm-agent")
    assert_does_the_main_job(venv / "bin/specvm", guest)
    assert list(venv.glob("lib/*/site-packages/specvm/py.typed"))
