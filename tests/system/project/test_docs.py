# SPDX-License-Identifier: GPL-2.0-or-later
"""The commands of the README and the manual, run as they are written."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from lab.guests.qemu_ga import files_that_start_qemu_ga
from lab.host import PATIENCE, REPOSITORY
from lab.hosts.arbiter import folder_arbiter
from lab.machines.devices import create_image
from lab.machines.machine import default_accelerator
from lab.machines.vm import qemu_binary
from specvm.cli import cli
from tests.support.guests.protected import NAME, replication, two_sites
from tests.support.specvm_command import SPECVM

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def blocks(page, containing="", language="sh"):
    text = next(path for path in PAGES if path.name == page).read_text()
    found = re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    chosen = [block for block in found if containing in block]
    assert chosen, f"{page} has no {language} block with {containing!r}"
    return chosen


def unknown_words(text):
    """The verbs and options after each `specvm` in code that the command does not have."""
    fenced = re.findall(r"^```(?:sh|console)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    inline = re.findall(r"`([^`]+)`", re.sub(r"(?ms)^```.*?^```", "", text))
    code = "\n".join([*fenced, *(each.replace("\n", " ") for each in inline)]).replace("\\\n", "")
    start = r"(?:^|\$ |\$\(|[|;&] |then |else |sudo |bin/)specvm (?:-c \S+ )?([a-z][^\n;#)&']*)"
    for line in re.findall(start, code, re.MULTILINE):
        line = re.split(r" -- | \|\| | \| [a-z]", line)[0]  # noqa: PLW2901
        words, command = line.split(), cli
        while isinstance(command, click.Group) and words:
            command = command.get_command(None, words.pop(0))
        if command is None:
            yield line
            continue
        known = [name for each in command.params for name in (*each.opts, *each.secondary_opts)]
        yield from set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", line)) - {*known, "--help"}


@pytest.mark.quick
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_verbs_options_and_links_exist(page):
    text = page.read_text()
    assert list(unknown_words(text)) == []
    for target, anchor in re.findall(r"\]\((?!http)([^)# ]*)#?([^) ]*)[^)]*\)", text):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_unknown_verbs_and_options_would_be_found():
    text = "`specvm revert web1` and\n```sh\nid=$(specvm begin web1 --until 5m)\n```\n"
    assert sorted(unknown_words(text)) == ["--until", "revert web1"]


# Stands for the reader, who waits for QEMU or opens a second terminal.
_QEMU = """#!/bin/bash
words=" $* "
[[ $words == *" -accel "* ]] || set -- "$@" -accel kvm
{qemu} "${{@/#kvm/{accelerator}}}" -pidfile pid -qmp unix:ready,server=on,wait=off >&2 &
until {specvm} status ./ready &>/dev/null; do kill -0 $! || exit; done
"""


def run_beside_qemu(folder, script):
    """In a folder like the checkout, on a network of its own. Nothing outlives the script."""
    (folder / "build/bin").mkdir(parents=True)
    (folder / "build/bin/specvm").symlink_to(SPECVM)
    paths = {"qemu": qemu_binary().absolute(), "specvm": SPECVM}
    quoted = {name: shlex.quote(str(path)) for name, path in paths.items()}
    wrapper = folder / "build/bin/specvm-qemu"
    wrapper.write_text(_QEMU.format(**quoted, accelerator=default_accelerator()))
    wrapper.chmod(0o755)
    for name in ("web", "db"):
        create_image(folder / f"{name}.qcow2", 64, "qcow2")
    alone = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child"]
    script = "ip link set lo up\n" + re.sub(r"(wait=off) &$", r"\1", script, flags=re.MULTILINE)
    done = subprocess.run(
        [*alone, "bash", "-euxc", script],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", ["README.md", "speculation.md"])
@pytest.mark.guest
def test_speculation_on_a_bare_socket(tmp_path, page):
    script = "".join(blocks(page, "./qmp.sock")) + "build/bin/specvm status ./qmp.sock"
    assert "rollbacks:  1," in run_beside_qemu(tmp_path, script)


@pytest.mark.guest
def test_xsync_and_recovery_after_a_crash(tmp_path):
    (start,), (recover,) = blocks("xsync.md", "specvm-qemu"), blocks("xsync.md", "journal recover")
    crash = 'pid=$(<pid); kill -9 "$pid"; while kill -0 "$pid"; do sleep 0.1; done\n'
    assert "state:      undrained" in run_beside_qemu(tmp_path, start + crash + recover)
    assert not list(tmp_path.glob("*.specvm-marker"))


@pytest.mark.guest
def test_failover_on_bare_sockets(tmp_path):
    (block,) = blocks("failover.md", "On the backup host")
    for theirs, ours in {
        "etcd://etcd1,etcd2,etcd3": "$PWD/claims",
        "tcp:backup:": "tcp:127.0.0.1:",
        "# On the backup host": "cd db",
        "# On the primary's host": "cd ../web",
        "specvm replicate": "specvm replicate --link-timeout 1m",
        "scp -p backup:": "cp -p ../db/",
    }.items():
        assert theirs in block
        block = block.replace(theirs, ours)
    start = """
        PATH=$PWD/build/bin:$PATH
        start() (
            mkdir "$1"; cd "$1"
            specvm-qemu -m 64M -display none -object speculation,id=spec -drive "file=../$1.qcow2" \
                -qmp unix:qmp.sock,server=on,wait=off -qmp unix:supervisor.sock,server=on,wait=off \
                "${@:2}"
        )
        start web; start db -incoming defer
    """
    crash = """
        kill -9 "$(<pid)"
        until specvm status ../db/qmp.sock | grep '^replica: *off'; do sleep 0.1; done
    """
    with folder_arbiter() as claims:
        (tmp_path / "claims").symlink_to(claims)
        run_beside_qemu(tmp_path, start + block + crash)
        records = [file.read_text() for file in Path(claims).iterdir()]
    assert "standby\n" in records
    assert "primary\n" not in records


# The reader waits for the guest after starting it, and says yes when asked.
_READER = """
    virsh() {
        command virsh "$@"
        [[ $1 != start ]] || until command virsh qemu-agent-command "$2" \\
            '{"execute": "guest-ping"}' &>/dev/null; do sleep 0.2; done
    }
    cd "$(mktemp -d -p /run)"
    printf '#!/bin/sh\\n' >check-the-guest; chmod +x check-the-guest
"""


def test_operators_day_with_a_libvirt_domain(libvirt, define, tmp_path):
    migrate = tmp_path / "migrate-database"
    migrate.write_text("#!/bin/sh\necho migrated | tee -a /tmp/migrations\n")
    guest = define("web1", files=files_that_start_qemu_ga() | {"/bin/migrate-database": migrate})

    def sh(*scripts):
        script = "set -eux\n" + "".join([_READER, *scripts])
        return libvirt.run("bash", "-c", script, input="yes\n", timeout=3 * PATIENCE)

    def python(page, containing):
        for block in blocks(page, containing, "python"):
            libvirt.run(Path(sys.executable), "-c", f"import specvm\n{block}")

    sh(*blocks("libvirt.md", "virsh start web1"))
    assert sh(*blocks("cli.md")).split().count("migrated") == 3
    python("python.md", "web1")
    python("libvirt.md", "web1")
    guest.attach()
    assert guest.agent.run("cat /tmp/migrations").split() == ["migrated"] * 4
    assert 'specvm_up{domain="web1"} 1' in sh(*blocks("monitoring.md"))
    assert "speculative" in sh(*blocks("install.md", "specvm doctor"))

    guest.virsh("destroy")
    sh(*blocks("libvirt.md", "specvm disable"))
    assert "specvm" not in guest.virsh("dumpxml")


@pytest.mark.long
@pytest.mark.root
def test_protection_between_two_hosts():
    with two_sites() as sites:
        for host in sites.hosts:
            host.start_supervisor()
        sites.enable()
        sites.boot()
        ours = {
            "web1": NAME,
            "qemu+ssh://backup/system": sites.there.host.peer_uri,
            "etcd://etcd1,etcd2,etcd3": sites.arbiter,
        }
        (script,), (program,) = blocks("protect.md"), blocks("protect.md", language="python")
        for theirs, value in ours.items():
            script = script.replace(theirs, shlex.quote(value))
            program = program.replace(f'"{theirs}"', repr(value))
        script = script.replace(" --to ", " --link-timeout 2m --to ")
        shown = sites.here.host.run("bash", "-euxc", script, timeout=5 * PATIENCE)
        assert "replica:    protected" in shown
        sites.count()
        assert replication(sites.here).state == "off"

        sites.here.host.run(sys.executable, "-c", f"import specvm\n{program}")
        assert replication(sites.here).session
