# SPDX-License-Identifier: GPL-2.0-or-later
"""`specvm try` in a VM that is verified."""

import subprocess
from functools import partial

import pytest

import specvm
from lab.host import PATIENCE, wait_for
from lab.hosts.libvirt_guest import commanded_domain
from specvm.verify import Secrets, Yara
from tests.support.guests.commanded import commanded_guest
from tests.support.guests.verified import Command, new_word, write_rule, write_secrets
from tests.support.observe import open_ids, run_state
from tests.support.specvm_command import SPECVM, command

pytestmark = pytest.mark.fresh(guest=commanded_guest)


def verified(guest, verifier, folder, incidents):
    settings = {"workers": 1, "hold": 0.1, "exempt": ["agent"], "evidence": folder}
    return guest.vm.verify([verifier], on_incident=incidents.append, **settings)


def test_secret_in_the_output_is_a_finding_and_named_as_the_cause(guest, tmp_path):
    word, incidents = new_word(), []
    attempt = ("try", guest.vm.spare_qmp, "--", "sh", "-c")
    with verified(guest, Secrets({"it": word.encode()}), tmp_path, incidents):
        assert command(*attempt, f"echo {word[:3]}").stdout == f"{word[:3]}\n"
        done = command(*attempt, f"touch /tmp/made; printf %s%s {word[:9]} {word[9:]}")
        assert (done.returncode, done.stdout) == (1, "")
        assert "a verifier's finding" in done.stderr
        # If the agent had the request in a clean interval, it replies again: a second finding.
        recurred = run_state(guest.vm) == "paused"
        assert ("paused" in done.stderr) == recurred
        guest.vm.qmp("cont")
        done = command(*attempt, f"touch /tmp/made; echo {word} >&2")
        assert (done.returncode, run_state(guest.vm)) == (1, "paused")
        assert all(each in done.stderr for each in ("paused", "virsh resume", "Nothing was kept"))
        assert not any(each in done.stderr for each in (word, "deadline"))
    guest.vm.qmp("cont")
    assert (open_ids(guest.vm), guest.has("/tmp/made"), len(incidents)) == ([], False, 2 + recurred)


@pytest.mark.parametrize("kind", ["secrets", "yara"])
def test_secret_is_found_across_replies_with_errors_between(guest, tmp_path, kind):
    word, incidents, heard, errors = new_word(), [], [], []
    is_yara = kind == "yara"
    verifier = Yara(write_rule(tmp_path, word), scan=["output"]) if is_yara else None
    step = "printf %s {}; echo . >&2; until rm /tmp/go 2>&-; do sleep 0.05; done"
    script = "; ".join(step.format(part) for part in (word[:11], word[11:16], word[16:]))

    def hear(parts, data):
        parts.append(data)
        if len(heard) == len(errors):
            guest.vm.agent.run("touch /tmp/go")

    with (
        verified(guest, verifier or Secrets({"it": word.encode()}), tmp_path, incidents),
        specvm.connect(guest.vm.spare_qmp) as vm,
        pytest.raises(specvm.GuestError, match=r"a verifier's finding .* while the command ran"),
        vm.speculate(),
    ):
        vm.run(
            ["sh", "-c", script], on_stdout=partial(hear, heard), on_stderr=partial(hear, errors)
        )
    assert b"".join(heard) == word[:16].encode()


def test_finding_during_the_question_is_named(guest, tmp_path):
    word, incidents = new_word(), []
    words = [SPECVM, "try", guest.vm.spare_qmp, "--ask", "--", "touch", "/tmp/made"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with (
        verified(guest, Secrets({"it": word.encode()}), tmp_path, incidents),
        subprocess.Popen(words, text=True, **pipes) as process,
    ):
        assert process.stderr.read(7) == "specvm:"
        guest.vm.agent.start("sh", f"echo {word} >/dev/ttyS0")
        wait_for(lambda: incidents, "the finding")
        assert "a verifier's finding" in process.communicate("y\n", PATIENCE)[1]
    guest.vm.qmp("cont")
    assert (process.returncode, guest.has("/tmp/made")) == (1, False)


@pytest.mark.thorough
def test_through_libvirt(libvirt, tmp_path):
    word, domain = new_word(), ["-c", libvirt.uri, "checked"]
    verify = [SPECVM, "verify", *domain, "--with", f"secrets:{write_secrets(tmp_path, word)}"]
    with commanded_domain(libvirt, "checked"), Command(verify, tmp_path):
        done = command("try", *domain, "--", "echo", "harmless")
        assert (done.returncode, done.stdout) == (0, "harmless\n")
        done = command("try", *domain, "--", "echo", word)
        assert (done.returncode, done.stdout) == (1, "")
        assert "a verifier's finding" in done.stderr
