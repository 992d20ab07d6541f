# SPDX-License-Identifier: GPL-2.0-or-later
"""The agent that cloud-init installs, run on the host with a socket for its port."""

import ast
import base64
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from lab.host import wait_for
from specvm.cloud import qga
from specvm.guest.agent import RefusedError, SocketAgent

pytestmark = pytest.mark.quick


@pytest.fixture(scope="module")
def port():
    ours, theirs = socket.socketpair()
    script = f"import runpy; runpy.run_path({qga.__file__!r})['serve'](0)"
    # Without site-packages, as in a guest.
    with ours, theirs, subprocess.Popen([sys.executable, "-ISc", script], stdin=theirs) as process:
        yield ours
        process.kill()


@pytest.fixture
def agent(port):
    return SocketAgent("test", lambda: None, port)


def encode(data):
    return base64.b64encode(data).decode()


def execute(agent, script, input=b""):
    request = {"path": "sh", "arg": ["-c", script], "capture-output": True}
    child = agent.call("guest-exec", request | {"input-data": encode(input)}, dict)

    def end():
        status = agent.call("guest-exec-status", child, dict)
        return status.pop("exited") and status

    return wait_for(end, "the command's end")


def test_command_gets_its_input_and_gives_its_output_and_status(agent):
    data = bytes(range(256)) * 4096
    end = execute(agent, "cat; echo oops >&2; exit 3", data)
    assert (end["exitcode"], end["out-data"], end["err-data"]) == (
        3,
        encode(data),
        encode(b"oops\n"),
    )
    assert execute(agent, "kill -TERM 0", data) == {"signal": 15}


def test_output_is_cut_as_the_real_agent_cuts_it(agent):
    end = execute(agent, "head -c 17M /dev/zero")
    assert (len(base64.b64decode(end["out-data"])), end["out-truncated"]) == (16 << 20, True)


def test_file_is_written_and_read_on_after_its_end(agent, tmp_path):
    path = tmp_path / "größe"
    writer = {"handle": agent.call("guest-file-open", {"path": str(path), "mode": "wb"}, int)}
    reader = {"handle": agent.call("guest-file-open", {"path": str(path)}, int)}
    for data in (b"one", b"two"):
        assert (
            agent.call("guest-file-write", writer | {"buf-b64": encode(data)}, dict)["count"] == 3
        )
        agent.call("guest-file-flush", writer, dict)
        read = agent.call("guest-file-read", reader, dict)
        assert read == {"count": 3, "buf-b64": encode(data), "eof": True}
    place = agent.call("guest-file-seek", reader | {"offset": -2, "whence": "end"}, dict)
    assert place["position"] == 4
    read = agent.call("guest-file-read", reader | {"count": 1}, dict)
    assert read == {"count": 1, "buf-b64": encode(b"w"), "eof": False}
    agent.call("guest-file-close", reader, dict)
    with pytest.raises(RefusedError, match="has not been found"):
        agent.call("guest-file-read", reader, dict)


def test_agent_outlasts_nonsense_and_half_a_request(port, agent):
    port.sendall(b'nonsense\n[]\n{"execute": "guest-')
    for command, arguments, why in [
        ("guest-fstrim", {}, "has not been found"),
        ("guest-exec", {"path": "/nonexistent"}, "No such file"),
        ("guest-exec-status", {"pid": 1}, "does not exist"),
        ("guest-sync", {}, "missing"),
    ]:
        with pytest.raises(RefusedError, match=why):
            agent.call(command, arguments, dict)
    assert agent.call("guest-sync", {"id": 7}, int) == 7


def test_agent_has_only_syntax_that_old_guests_know():
    assert ast.parse(Path(qga.__file__).read_text(), feature_version=(3, 8)).body
