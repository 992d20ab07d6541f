# SPDX-License-Identifier: GPL-2.0-or-later
"""Gives each test a VM in the same state; see docs/pytest.md.

pytest loads this in every run, so the work is in parent.py, which only a fixture imports.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import pytest

from specvm.errors import Error

if TYPE_CHECKING:
    from specvm.pytest_plugin.parent import Parent
    from specvm.vm import VM

_OPTIONS = {
    "domain": ("DOMAIN", "the running VM to fork for each test: a libvirt domain or a QMP socket"),
    "uri": ("URI", "its libvirt host (default: as for virsh)"),
    "point": ("NAME", "its restore point to fork (default: its state at the first test)"),
}

_PARENTS = pytest.StashKey[dict[str, "Parent"]]()
_RUN = pytest.StashKey[str]()
# pytest-xdist's controller forgets the points that its workers share.
_SHARED = pytest.StashKey[set[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("specvm", "a fork of a VM for each test")
    for name, (metavar, help) in _OPTIONS.items():
        group.addoption(f"--specvm-{name}", metavar=metavar, help=help)
        parser.addini(f"specvm_{name}", help)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "specvm(network): the network of the test's fork")
    own = f"pytest-{os.uname().nodename}-{os.getpid()}-{time.time():.0f}"
    config.stash[_RUN] = getattr(config, "workerinput", {}).get("specvm", own)
    config.stash[_PARENTS] = {}
    config.stash[_SHARED] = set()


def _setting(config: pytest.Config, name: str) -> str | None:
    return config.getoption(f"specvm_{name}") or config.getini(f"specvm_{name}") or None


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["specvm"] = node.config.stash[_RUN]


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    node.config.stash[_SHARED].update(getattr(node, "workeroutput", {}).get("specvm", ()))


def pytest_unconfigure(config: pytest.Config) -> None:
    for domain in config.stash.get(_SHARED, ()):
        _forget(config, domain)


def _forget(config: pytest.Config, domain: str) -> None:
    from specvm.pytest_plugin.parent import forget

    forget(domain, _setting(config, "uri"), config.stash[_RUN])


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(
    fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest
) -> Generator[None, object, object]:
    """Let go of a parent before its fixture ends it, whatever the scope of that."""
    value = yield
    if fixturedef.argname == "specvm_parent" and isinstance(value, str | os.PathLike):
        request.addfinalizer(lambda: _let_go(request.config, _as_domain(value)))
    return value


def _let_go(config: pytest.Config, domain: str) -> None:
    if not (parent := config.stash[_PARENTS].pop(domain, None)):
        return
    parent.close()
    if parent.has_kept and hasattr(config, "workeroutput"):
        config.workeroutput.setdefault("specvm", []).append(domain)
    elif parent.has_kept:
        _forget(config, domain)


def _as_domain(value: object) -> str:
    """A test may change the working folder."""
    if isinstance(value, str) and "/" not in value:
        return value
    if isinstance(value, str | os.PathLike):
        return os.path.abspath(value)  # noqa: PTH100
    pytest.fail(
        f"specvm: the fixture specvm_parent gave {value!r}. Give the name of a libvirt domain, or "
        "the path of a QMP socket that has no other client.",
        pytrace=False,
    )


@contextmanager
def _without_traceback() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise pytest.fail.Exception(f"specvm: {error}", pytrace=False) from None


@pytest.fixture(scope="session")
def specvm_parent(pytestconfig: pytest.Config) -> str:
    """The running VM that `specvm_fork` forks. Override it to start one of your own."""
    if not (domain := _setting(pytestconfig, "domain")):
        pytest.fail(
            "specvm: no VM is named. Give --specvm-domain DOMAIN, set specvm_domain in pytest's "
            "configuration, or override the fixture specvm_parent.",
            pytrace=False,
        )
    if "/" not in domain:
        return domain
    ini = None if pytestconfig.getoption("specvm_domain") else pytestconfig.inipath
    return str((ini.parent if ini else pytestconfig.invocation_params.dir) / domain)


@pytest.fixture(scope="session")
def specvm_prepare() -> Callable[[VM], object]:
    """Override it with a function that gets the parent once, before its state is kept."""
    return lambda vm: None


@pytest.fixture
def specvm_fork(
    request: pytest.FixtureRequest,
    specvm_parent: object,
    specvm_prepare: Callable[[VM], object],
    tmp_path_factory: pytest.TempPathFactory,
) -> Iterator[VM]:
    """A `specvm.VM` for this test alone, in the same state as for every other test."""
    from specvm.pytest_plugin.parent import Parent, locked

    config, domain = request.config, _as_domain(specvm_parent)
    parents, chosen = config.stash[_PARENTS], _setting(config, "point")
    marker = request.node.get_closest_marker("specvm")
    network = marker.kwargs.get("network", False) if marker else False
    with ExitStack() as stack:
        with _without_traceback():
            if domain not in parents:
                parents[domain] = Parent(domain, _setting(config, "uri"))
            parent = parents[domain]
            if not (chosen or parent.has_kept):
                # The workers' folders are in one of their run's.
                own = tmp_path_factory.getbasetemp()
                with locked(own.parent if hasattr(config, "workerinput") else own):
                    parent.keep_once(config.stash[_RUN], specvm_prepare)
            fork = stack.enter_context(parent.forked(chosen or config.stash[_RUN], network))
        yield fork
