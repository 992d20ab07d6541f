# SPDX-License-Identifier: GPL-2.0-or-later
"""The deadline of a guest's question, on the host's clock."""

import signal

import pytest

from lab.guests.predictions import specvm_predict
from lab.network.web import web_server
from tests.support.guests.asking import asking_guest

pytestmark = pytest.mark.fresh(guest=asking_guest)


def test_a_frozen_controller_lets_nothing_out(guest):
    with (
        web_server({"/page": b"\nreal\n"}) as web,
        specvm_predict(guest.vm, "--with", f"http:origin={web.url}", "--deadline", "2s") as it,
    ):
        assert guest.run("chain /page") == ["", "real"]
        with web.stalled():
            guest.start("chain /page")
            guest.wait_counts(predicted=1)
            it.send_signal(signal.SIGSTOP)
            assert guest.read() == ["chain: /page: no answer came before the host's deadline"]
