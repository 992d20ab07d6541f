# SPDX-License-Identifier: GPL-2.0-or-later
"""A libvirt domain that the tests of one file share."""

import pytest

from lab.hosts.libvirt_guest import commanded_domain


@pytest.fixture(scope="module")
def domain(kept_libvirt):
    with commanded_domain(kept_libvirt, "files and more") as guest:
        yield guest
