# SPDX-License-Identifier: GPL-2.0-or-later
"""For a list of like cases that each need a guest."""

import pytest


def sampled(cases, every):
    """The first case and each `every`th after it run in 'make test'. The others are thorough."""
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=[pytest.mark.thorough] if index % every else [],
        )
        for index, case in enumerate(cases)
    ]
