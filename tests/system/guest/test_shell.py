# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm try --shell`."""

import pytest

from lab.host import PATIENCE, wait_for
from tests.support.guests.commanded import WITNESS
from tests.support.guests.served import RESTART_AGENT, SET_UP_SYSTEM, served_guest
from tests.support.observe import open_ids
from tests.support.terminal import on_terminal

pytestmark = pytest.mark.fresh(guest=served_guest)

both_ways = pytest.mark.parametrize("way", ["agent", "ssh"])


def shell(guest, way, *options):
    return on_terminal("try", guest.vm.spare_qmp, *guest.by(way), "--shell", *options)


@pytest.mark.parametrize(
    ("way", "answer"), [("agent", "y"), ("agent", "n"), ("ssh", "y"), ("ssh", "n")]
)
@pytest.mark.thorough_cases("agent-n", "ssh-y", "ssh-n")
def test_shell_has_a_terminal_and_its_end_asks(guest, way, answer):
    with shell(guest, way) as terminal:
        terminal.expect("# ")
        assert terminal.is_raw()
        terminal.type(f"{WITNESS}; >/tmp/made; echo $(stty size </dev/tty) $TERM $PWD\r")
        terminal.expect("31 101 vt220 /root\r\n")
        terminal.resize(40, 120)
        terminal.type("until [ $(stty size | tr -d ' ') = 40120 ]; do :; done; echo $((6*7)).\r")
        terminal.expect("42.")
        terminal.type("sh -c 'echo $((7*7)).; exec sleep 600'\r")
        terminal.expect("49.")
        terminal.type("\x03")
        terminal.expect("# ")
        terminal.type("exit $?\r")
        terminal.expect("exited with 130. Commit?")
        assert (terminal.is_raw(), len(open_ids(guest.vm))) == (False, 1)
        terminal.type(f"{answer}\r")
        assert terminal.process.wait(PATIENCE) == (0 if answer == "y" else 130)
    assert (guest.has("/tmp/made"), guest.runs(), guest.leftovers()) == (answer == "y", 1, "")


@both_ways
@pytest.mark.thorough
def test_rollback_ends_the_shell_and_restores_the_terminal(guest, way):
    with shell(guest, way) as terminal:
        terminal.expect("# ")
        guest.vm.fail(*open_ids(guest.vm))
        terminal.type(f"{WITNESS}\r")
        terminal.expect("rolled back while the command ran")
        assert (terminal.process.wait(PATIENCE), terminal.is_raw()) == (1, False)
    assert guest.runs() == 0


@both_ways
@pytest.mark.thorough
def test_command_of_another_user_shows_all_its_output(guest, way):
    script = "id -un >$(tty); trap '' HUP; sleep 600 & seq 20000"
    with shell(guest, way, "--user", "db", "--dry-run", "--", "sh", "-c", script) as terminal:
        terminal.expect("db\r\n")
        shown = terminal.expect("specvm: ").split()
        assert shown == [str(each) for each in range(1, 20001)]
        assert terminal.process.wait(PATIENCE) == 0


@pytest.mark.thorough
def test_endless_output_waits_for_the_screen_and_ends_at_ctrl_c(guest):
    with shell(guest, "agent") as terminal:
        terminal.expect("# ")
        terminal.type("yes\r")
        terminal.expect("y\r\ny\r\n")
        wait_for(lambda: guest.vm.agent.run("cut -d' ' -f3 /proc/$(pidof yes)/stat") == "S", "yes")
        terminal.type("\x03")
        assert len(terminal.expect("# ")) < 1 << 20


@pytest.mark.thorough
def test_shell_outlasts_a_restart_of_the_agent(guest):
    with shell(guest, "agent") as terminal:
        terminal.expect("# ")
        terminal.type("until [ -e /tmp/go ]; do sleep 0.1; done; while sleep 0.1; do id; done\r")
        terminal.expect("\n")
        guest.vm.agent.run(f"{RESTART_AGENT}\ntouch /tmp/go")
        terminal.expect("uid=0")
        terminal.type("\x03")
        terminal.expect("# ")
        terminal.type("exit 0\r")
        terminal.expect("exited with 0. Commit?")


@pytest.mark.thorough
def test_guest_without_terminals_is_named(guest):
    guest.vm.agent.run("umount /dev/pts")
    with shell(guest, "agent") as terminal:
        terminal.expect("needs /dev/pts")
        assert (terminal.process.wait(PATIENCE), open_ids(guest.vm)) == (1, [])


@pytest.mark.thorough
def test_through_libvirt(domain):
    domain.agent.run(SET_UP_SYSTEM)
    with on_terminal("-c", domain.host.uri, "try", domain.name, "--shell") as terminal:
        terminal.expect("# ")
        terminal.type("stty size >/tmp/size; exit\r")
        terminal.expect("Commit?")
        terminal.type("y\r")
        assert terminal.process.wait(PATIENCE) == 0
    assert domain.agent.run("cat /tmp/size") == "31 101"
