# SPDX-License-Identifier: GPL-2.0-or-later
import pytest

from tests.support.supervision import Drill


@pytest.fixture
def drill(guest):
    """The guest, with an arbiter and supervisors at hand."""
    with Drill(guest) as drill:
        yield drill
