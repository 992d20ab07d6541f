# SPDX-License-Identifier: GPL-2.0-or-later
"""The metrics of restore points."""

import errno
import random
import time

import pytest

from lab.host import wait_for
from tests.support.specvm_command import output, parse_metrics


def test_points_are_counted_and_so_are_lost_ones(make, storage):
    root = make(on=storage).start()

    def metrics():
        values = parse_metrics(output("metrics", root.vm.spare_qmp), root.vm.spare_qmp)
        return {key: value for key, value in values.items() if key.startswith("points")}

    limit = root.vm.history().limit
    empty = {"points_readable": 1, "points": 0, "points_lost": 0, "points_bytes": 0}
    assert metrics() == empty | {"points_limit_bytes": pytest.approx(limit, rel=0.1)}

    chance, before = random.Random(0), time.time()
    root.write(0, 0, chance.randbytes(4096))
    root.vm.keep("first")
    values = metrics()
    assert (values["points"], values["points_lost"]) == (1, 0)
    assert values["points_bytes"] == root.vm.history().size > 0
    assert 0 < values["points_newest_age_seconds"] < time.time() - before

    storage.fail_writes(errno.ENOSPC, "*.history")
    root.write(0, 0, chance.randbytes(4096))
    root.flush()
    root.vm.qmp("stop")
    wait_for(lambda: root.vm.history().points[0].problem, "the point to be given up")
    values = metrics()
    assert (values["points"], values["points_lost"]) == (1, 1)
    assert "points_newest_age_seconds" not in values
