# SPDX-License-Identifier: GPL-2.0-or-later
"""Spin searches every run of failover.pml."""

import re
from pathlib import Path

import pytest

from lab.host import run

MODEL = Path(__file__).with_name("failover.pml")
TWO_PRIMARIES = "p_spoke&&s_spoke"
LOST_OUTPUT = "released<=s_resumed"
WINNER_OVERWRITTEN = "record!="
PROTECT = "CONFIRM_RESTART"


def violation(folder, *definitions):
    """The first assertion that some run breaks, or None after a whole search."""
    # Spin would pass -D through a shell, unquoted.
    lines = [f"#define {each}" for each in definitions]
    (folder / MODEL.name).write_text("\n".join([*lines, MODEL.read_text()]))
    run("spin", "-a", MODEL.name, cwd=folder)
    run("gcc", "-w", "-DSAFETY", "-o", "pan", "pan.c", cwd=folder)
    report = run("./pan", "-n", "-w20", cwd=folder)
    if found := re.search(r"assertion violated (.*) \(at depth", report):
        return found[1]
    assert "errors: 0" in report, report
    assert "Search not completed" not in report, report
    assert "depth too small" not in report, report
    return None


@pytest.mark.quick
@pytest.mark.parametrize("terms", [(), (PROTECT,)], ids=["replicate", "protect"])
def test_one_side_goes_on_with_all_that_was_released(tmp_path, terms):
    assert violation(tmp_path, *terms) is None


@pytest.mark.parametrize(
    "state",
    [
        "s_spoke && released == EPOCHS",
        "p_spoke && record == primary_won && s_has > 0",
        "p_spoke && record == nobody && s_link == closed",
        "s_spoke && s_link == closed && p_state == unconfirmed && !s_dismissed",
    ],
    ids=["takeover", "primary wins", "goodbye", "fenced restart"],
)
def test_model_is_not_safe_by_standing_still(tmp_path, state):
    assert violation(tmp_path, PROTECT, f"REACH ({state})") == "0"


BUGS = {
    "ACK_BEFORE_WHOLE": LOST_OUTPUT,
    "RELEASE_WHEN_SENT": LOST_OUTPUT,
    "CLAIM_EXPIRES": TWO_PRIMARIES,
    "CONTINUE_ON_LOSS": TWO_PRIMARIES,
    "FORGETS_TO_ASK": TWO_PRIMARIES,
    "QUIT_UNCONFIRMED": TWO_PRIMARIES,
    "RENEWS_IN_DOUBT": WINNER_OVERWRITTEN,
    "RESTARTED_STANDBY_CLAIMS": TWO_PRIMARIES,
    "RESTART_UNASKED": TWO_PRIMARIES,
    "SILENCE_MEANS_YES": TWO_PRIMARIES,
    "STANDBY_RESTARTS_UNASKED": TWO_PRIMARIES,
    "TAKEOVER_AFTER_GOODBYE": TWO_PRIMARIES,
    "UNPROTECT_UNCONFIRMED": TWO_PRIMARIES,
}


@pytest.mark.parametrize("bug", BUGS)
def test_broken_variant_is_caught(tmp_path, bug):
    terms = [PROTECT] if bug in ("FORGETS_TO_ASK", "RENEWS_IN_DOUBT") else []
    assert BUGS[bug] in (violation(tmp_path, *terms, f"BUG_{bug}") or "")


def test_every_broken_variant_is_run():
    assert set(re.findall(r"BUG_([A-Z_]+)", MODEL.read_text())) == set(BUGS)
