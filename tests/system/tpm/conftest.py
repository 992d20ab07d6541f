# SPDX-License-Identifier: GPL-2.0-or-later
"""A VM without a guest system that has a disk, a UART and a TPM."""

import itertools
from contextlib import ExitStack

import pytest

from tests.support.guests.sealing import Sealer


@pytest.fixture
def make(tmp_path):
    """make(on=storage, tpm={...}, **properties) is one that has not been started."""
    numbers = itertools.count()
    with ExitStack() as stack:

        def make(*devices, on=None, **options):
            folder = (on.path if on else tmp_path) / f"vm{next(numbers)}"
            folder.mkdir()
            made = stack.enter_context(Sealer(folder, *devices, *filter(None, [on]), **options))
            if on:
                on.settle()
            return made

        yield make


@pytest.fixture
def guest(make):
    return make().boot()
