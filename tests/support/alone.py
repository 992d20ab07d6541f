# SPDX-License-Identifier: GPL-2.0-or-later
"""A pytest plugin: the tests in tests/timing/ run one at a time, after all others.

pytest-xdist's workers leave them out. Its controller runs them once the workers have ended.
"""

from pathlib import Path

import pytest

_TIMING = Path(__file__).parent.parent / "timing"


def _is_controller(config):
    return config.pluginmanager.has_plugin("dsession")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    timed = [item for item in items if item.path.is_relative_to(_TIMING)]
    others = [item for item in items if not item.path.is_relative_to(_TIMING)]
    if hasattr(config, "workerinput"):
        items[:] = others
    else:
        items[:] = timed if _is_controller(config) else others + timed
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session):
    result = yield
    if _is_controller(session.config):
        by_workers = session.testscollected
        items = session.perform_collect()
        session.testscollected += by_workers
        for item, following in zip(items, [*items[1:], None], strict=False):
            if session.shouldfail:
                raise session.Failed(session.shouldfail)
            item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
    return result
