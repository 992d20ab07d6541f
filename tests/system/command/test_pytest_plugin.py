# SPDX-License-Identifier: GPL-2.0-or-later
"""The pytest plug-in, in runs of pytest of their own against real guests."""

import os

import pytest

from lab.hosts.libvirt_guest import commanded_domain
from tests.support.guests.commanded import commanded_guest
from tests.system.project.test_docs import blocks

pytest_plugins = ["pytester"]

CONFTEST = """
    import pytest

    @pytest.fixture(scope="session")
    def specvm_prepare():
        return lambda vm: vm.run(["sh", "-c", "echo prepared >>/tmp/log"])
"""
TESTS = """
    import pytest

    @pytest.mark.parametrize("number", range(4))
    def test_state(specvm_fork, number):
        with open("forks", "a") as forks:
            print(specvm_fork.name, file=forks)
        done = specvm_fork.run(["sh", "-c", "echo mine >>/tmp/log; cat /tmp/log; rm -r /bin"])
        assert done.stdout == b"prepared\\nmine\\n"
        assert number, "a test that fails loses its fork too"
"""


@pytest.fixture
def scratch(tmp_path_factory, monkeypatch):
    """Where the forks of a QMP socket have their folders. A socket's path must be short."""
    monkeypatch.setenv("TMPDIR", str(folder := tmp_path_factory.mktemp("t")))
    return folder


@pytest.fixture
def suite(pytester):
    pytester.makeconftest(CONFTEST)
    pytester.makepyfile(TESTS)
    return pytester


@pytest.mark.fresh(guest=commanded_guest)
@pytest.mark.guest
@pytest.mark.thorough_cases("0")
@pytest.mark.parametrize("workers", ["0", "2"])
def test_each_test_has_the_same_state_and_nothing_is_left(guest, suite, scratch, workers):
    no_process = 1 << 22
    guest.vm.keep(f"pytest-{os.uname().nodename}-{no_process}-1")
    guest.vm.keep(living := f"pytest-{os.uname().nodename}-{os.getpid()}-1")
    suite.makeini(f"[pytest]\nspecvm_domain = ./{os.path.relpath(guest.vm.spare_qmp)}")

    suite.runpytest_subprocess("-n", workers).assert_outcomes(passed=3, failed=1)
    forks = set((suite.path / "forks").read_text().split())
    assert len(forks) == 4
    assert all(each.startswith(f"{scratch}/specvm-fork-") for each in forks)
    assert list(scratch.glob("specvm-*")) == []
    assert [each.name for each in guest.vm.history().points] == [living]
    assert guest.vm.agent.run("cat /tmp/log") == "prepared"


@pytest.mark.fresh(guest=commanded_guest)
@pytest.mark.guest
@pytest.mark.thorough
def test_manuals_example_runs_from_a_named_point_which_stays(guest, pytester):
    guest.vm.agent.run("mkdir -p /etc; touch /etc/passwd")
    guest.vm.keep("clean")
    guest.vm.agent.run("rm /etc/passwd")
    pytester.makepyfile(*blocks("pytest.md", "def test_", "python")[:1])
    words = ["--specvm-domain", guest.vm.spare_qmp]
    pytester.runpytest_subprocess(*words).assert_outcomes(passed=1, failed=1)
    pytester.runpytest_subprocess(*words, "--specvm-point=clean").assert_outcomes(passed=2)
    assert [each.name for each in guest.vm.history().points] == ["clean"]


@pytest.mark.thorough
def test_workers_share_a_libvirt_domain(libvirt, suite):
    with commanded_domain(libvirt, "web1") as guest:
        words = ["-n2", "--specvm-domain=web1", f"--specvm-uri={libvirt.uri}"]
        suite.runpytest_subprocess(*words).assert_outcomes(passed=3, failed=1)
        assert libvirt.virsh("list", "--name") == "web1"
        assert not libvirt.run("find", "/var/lib/libvirt", "-name", "*-fork*")
        with guest.connect() as vm:
            assert vm.history().points == ()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "no VM is named*--specvm-domain*"),
        (["--specvm-domain=./gone"], "*gone: cannot connect*"),
    ],
)
def test_missing_vm_is_an_error_and_costs_other_tests_nothing(pytester, options, words):
    pytester.makepyfile("""
        import sys

        def test_other():
            assert "specvm.pytest_plugin" in sys.modules
            assert not {"specvm.pytest_plugin.parent", "specvm.history", "libvirt"} & {*sys.modules}

        def test_guest(specvm_fork):
            pass
    """)
    result = pytester.runpytest_subprocess(*options)
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines([f"specvm: {words}"])
    result.stdout.no_fnmatch_line("*parent.py*")
