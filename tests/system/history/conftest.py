# SPDX-License-Identifier: GPL-2.0-or-later
"""The VM whose every byte is known."""

from contextlib import ExitStack

import pytest

from tests.support.guests.historic import Historic


@pytest.fixture
def make(tmp_path):
    """make(*devices, on=storage, **properties) is one that has not been started."""
    with ExitStack() as stack:

        def make(*devices, on=None, **properties):
            folder, more = (on.path, [on]) if on else (tmp_path, [])
            made = stack.enter_context(Historic(folder, *devices, *more, **properties))
            if on:
                on.settle()
            return made

        yield make


@pytest.fixture
def root(make):
    return make().start()
