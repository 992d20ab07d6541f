# SPDX-License-Identifier: GPL-2.0-or-later
import pytest

from lab.guests.kernel import DEFAULT_SERIES, NEWEST


@pytest.fixture(params=[DEFAULT_SERIES, pytest.param(NEWEST, marks=pytest.mark.long)])
def tracker_series(request):
    return request.param
