# SPDX-License-Identifier: GPL-2.0-or-later
import pytest

from lab.host import REPOSITORY, run


@pytest.fixture(scope="session")
def package(tmp_path_factory):
    """What `make deb` builds."""
    folder = tmp_path_factory.mktemp("deb")
    run(REPOSITORY / "packaging/build-deb.sh", folder)
    return next(folder.glob("specvm_*.deb"))
