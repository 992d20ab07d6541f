# SPDX-License-Identifier: GPL-2.0-or-later
"""The list of tests that `make test` leaves out stays true."""

import sys

from thorough import names_of, thorough_tests

from lab.host import REPOSITORY, run


def test_every_line_names_a_test_that_is_neither_quick_nor_long():
    selection = ["--collect-only", "--quiet", "-m", "thorough and not quick and not long"]
    found = run(sys.executable, "-m", "pytest", *selection, cwd=REPOSITORY).splitlines()
    assert thorough_tests() - {name for line in found for name in names_of(line)} == set()
