# SPDX-License-Identifier: GPL-2.0-or-later
"""A guest's questions and their predictions, step by step."""

import json
import re

import pytest

import specvm
from lab.host import LabError, wait_for
from tests.support.guests.asking import Scripted
from tests.support.observe import QUIET, assert_held, held_items, open_ids, refusal


@pytest.mark.quick
def test_output_waits_for_the_real_answer(asking):
    asking.serve(resolver := Scripted(q="yes"))
    asking.start("ask q")
    assert_held(asking.vm, "out", asking.outside)
    resolver.answer(q="yes")
    assert asking.read() == ["yes"]


@pytest.mark.quick
def test_the_same_call_returns_the_real_answer(asking):
    asking.serve(resolver := Scripted(q="wrong"))
    before = asking.counts()
    asking.start("echo before; ask --verbose q | tee /tmp/seen")
    wait_for(lambda: "wrong" in asking.vm.agent.run("cat /tmp/seen; true"), "the guest's guess")
    resolver.answer(q="right")
    assert asking.read() == ["before", "specvm-guest: real answer, after a rollback", "right"]
    assert asking.vm.agent.run("cat /tmp/seen; rm /tmp/seen") == "right"
    assert resolver.asked == ["q"]
    after = asking.counts()
    assert (after.questions, after.wrong) == (before.questions + 1, before.wrong + 1)


def test_the_resolver_decides_what_is_equivalent(asking):
    resolver = Scripted(q="YES")
    resolver.equivalent = lambda predicted, real: predicted.lower() == real
    asking.serve(resolver)
    asking.start("ask q")
    asking.wait_counts(open=1)
    resolver.answer(q="yes")
    assert asking.read() == ["YES"]


@pytest.mark.parametrize("ahead", [False, True])
def test_a_question_from_a_wrong_prediction_is_asked_only_ahead(asking, ahead):
    asking.serve(resolver := Scripted(q="wrong", wrong="guess"), ahead=ahead)
    asking.start('ask "$(ask q)"')
    asking.wait_counts(open=2)
    assert held_items(asking.vm, "questions") == 1
    wait_for(lambda: len(resolver.asked) == 1 + ahead, "the questions")
    resolver.answer(q="right")

    # The guest's second question is at the place of the one that has been undone.
    wait_for(lambda: "right" in resolver.asked, "the question from the real answer")
    resolver.answer(wrong="late")
    assert asking.outside.is_silent(QUIET)
    resolver.answer(right="done")
    assert asking.read() == ["done"]
    assert ("wrong" in resolver.asked) == ahead


def test_a_question_waits_for_the_operators_speculation(asking):
    asking.serve(resolver := Scripted())
    resolver.answer(kept="yes")
    with asking.vm.speculate() as attempt:
        asking.start("ask undone")
        asking.wait_counts(pending=1)
        attempt.fail()
    with asking.vm.speculate():
        asking.start("ask kept")
        asking.wait_counts(pending=1)
        assert asking.outside.is_silent(QUIET)
        assert resolver.asked == []
    assert asking.read() == ["yes"]
    assert resolver.asked == ["kept"]


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize("wrong", ["a", "b", "ab"])
def test_two_calls_wait_at_one_checkpoint(asking, order, wrong):
    asking.serve(Scripted()).close()
    asking.start("(ask a >/tmp/a & ask b >/tmp/b; wait); cat /tmp/a /tmp/b")
    asking.wait_counts(pending=2)
    resolver = Scripted(**{name: "wrong" if name in wrong else name.upper() for name in "ab"})
    asking.serve(resolver)
    asking.wait_counts(open=2)
    for left, name in zip((1, 0), order, strict=True):
        resolver.answer(**{name: name.upper()})
        asking.wait_counts(pending=left)
    assert asking.read() == ["A", "B"]
    assert sorted(resolver.asked) == ["a", "b"]


def test_an_answer_outlasts_the_operators_rollback(asking):
    asking.serve(resolver := Scripted())
    asking.start("ask q; touch /tmp/answered")
    asking.wait_counts(pending=1)
    with asking.vm.speculate() as attempt:
        resolver.answer(q="yes")
        asking.vm.agent.run("until rm /tmp/answered; do sleep 0.01; done")
        attempt.fail()
    assert asking.read() == ["yes"]
    assert resolver.asked == ["q"]


def test_the_operator_can_fail_a_prediction_but_not_commit_it(asking):
    asking.serve(resolver := Scripted(q="guess"))
    asking.start("ask q")
    asking.wait_counts(open=1)
    (prediction,) = asking.vm.status().open
    assert prediction.owner == "prediction"
    assert "only its controller" in refusal(asking.vm.commit, prediction.id)
    asking.vm.fail(prediction.id)
    assert asking.outside.is_silent(QUIET)
    assert open_ids(asking.vm) == []
    resolver.answer(q="real")
    assert asking.read() == ["real"]


def test_exact_waits_and_barrier_waits(asking):
    asking.serve(resolver := Scripted(p="guess", q="yes"))
    asking.start("ask --exact p; ask q; specvm-guest barrier; touch /tmp/passed")
    asking.wait_counts(pending=1)
    assert asking.outside.is_silent(QUIET)
    assert open_ids(asking.vm) == []
    resolver.answer(p="real")
    asking.wait_counts(open=1)
    asking.vm.agent.run("until ps | grep -q '[g]uest barrier$'; do sleep 0.01; done; sleep 0.2")
    assert "passed" not in asking.vm.agent.run("ls /tmp")
    resolver.answer(q="yes")
    assert asking.read() == ["real", "yes"]
    asking.vm.agent.run("rm /tmp/passed")


@pytest.mark.parametrize("which", ["newest", "oldest"])
def test_abort_goes_back_to_its_prediction(asking, which):
    asking.serve(resolver := Scripted(p="P", q="Q"), ahead=True)
    asking.start("ask --verbose p; ask --verbose q")
    asking.wait_counts(open=2)
    listed = json.loads(asking.vm.agent.run("specvm-guest open --json"))
    assert [each["owner"] for each in listed] == ["prediction"] * 2
    assert [each["id"] for each in listed] == open_ids(asking.vm)

    target = "newest" if which == "newest" else listed[0]["id"]
    asking.vm.agent.start("sh", f"specvm-guest abort {target}; touch /tmp/went-on")
    asking.wait_counts(open=int(which == "newest"))
    resolver.answer(p="P", q="Q")
    lines = asking.read()
    assert lines[1::2] == ["P", "Q"]
    assert "after a rollback" in lines[2 if which == "newest" else 0]
    assert "went-on" not in asking.vm.agent.run("ls /tmp")
    with pytest.raises(LabError, match="no such prediction"):
        asking.vm.agent.run(f"specvm-guest abort {target}")


@pytest.mark.parametrize("decision", ["commit", "fail"])
def test_predictions_make_way_for_the_operator(asking, decision):
    asking.serve(resolver := Scripted(p="wrong", q="wrong"), ahead=True)
    before = asking.counts()
    asking.start("ask p; ask q")
    asking.wait_counts(open=2)
    with asking.vm.speculate() as attempt:
        asking.vm.agent.run("touch /tmp/tried")
        resolver.answer(p="P")
        asking.wait_counts(questions=before.questions + 3)
        assert re.fullmatch(rf"{attempt.id} host \d+ ms", asking.vm.agent.run("specvm-guest open"))
        for target in (attempt.id, "newest"):
            with pytest.raises(LabError, match="no such prediction"):
                asking.vm.agent.run(f"specvm-guest abort {target}")
        assert asking.counts().wrong == before.wrong
        getattr(attempt, decision)()
    resolver.answer(q="Q")
    assert asking.read() == ["P", "Q"]
    assert bool(asking.vm.agent.run("rm /tmp/tried 2>&- && echo kept; true")) == (
        decision == "commit"
    )


def test_an_allowed_channel_is_held_and_replayed_unless_it_is_exempt(asking):
    asking.serve(resolver := Scripted(q="wrong"), exempt=[])
    asking.start("ask q | tee /tmp/seen")
    asking.wait_counts(open=1)
    request = asking.vm.agent.start(
        "sh", "until grep . /tmp/seen; do sleep 0.01; done; rm /tmp/seen"
    )
    wait_for(lambda: held_items(asking.vm, "agent"), "the agent's reply at the gate")
    with pytest.raises(TimeoutError):
        asking.vm.agent.result(request, QUIET)
    resolver.answer(q="right")
    assert asking.vm.agent.result(request) == "right"
    assert asking.read() == ["right"]


def test_a_rule_lets_a_question_out_of_the_operators_speculation(asking):
    asking.serve(resolver := Scripted())
    resolver.answer(q="yes")
    with asking.vm.speculate(rules=[specvm.allow("questions")]):
        assert asking.vm.agent.run("specvm-guest ask test q") == "yes"


def test_calls_that_wait_together_are_not_predicted_for_ever(asking):
    asking.serve(Scripted()).close()
    asking.start("asker threads test 20")
    asking.wait_counts(pending=20)
    before = asking.counts()
    asking.serve(resolver := Scripted(**{str(number): "wrong" for number in range(20)}))
    asking.wait_counts(open=20)
    for left, number in enumerate(list(resolver.guesses)):
        resolver.answer(**{number: number})
        asking.wait_counts(pending=19 - left)
    assert sorted(asking.read()) == sorted(f"{number} {number}" for number in range(20))
    assert asking.counts().predicted - before.predicted < 2 * 20


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (specvm.RefusedError("not that"), "does not take this question: not that."),
        (specvm.ResolveError("it is down"), "could not get the answer: it is down."),
        (
            KeyError("private"),
            "could not get the answer: it has a fault, which the host has logged.",
        ),
    ],
)
def test_an_error_takes_back_the_prediction(asking, error, told):
    asking.serve(resolver := Scripted(q="guess"))
    asking.start("ask q")
    asking.wait_counts(open=1)
    resolver.answer(q=error)
    assert asking.read() == [f"specvm-guest: test: the resolver {told}", ""]


def test_the_deadline_takes_back_predictions_until_they_stop(asking):
    controller = asking.serve(Scripted(q="guess"), deadline=0.2)
    wrong = asking.counts().wrong

    def has_stopped():
        assert "before the host's deadline" in asking.run("ask q")[0]
        return not controller.scores()["test"].is_predicting

    wait_for(has_stopped, "predicting to stop")
    assert asking.counts().wrong > wrong


def test_a_paused_vm_gets_its_answer_when_it_goes_on(asking):
    asking.serve(resolver := Scripted(q="wrong"))
    asking.start("ask q")
    asking.wait_counts(open=1)
    asking.vm.qmp("stop")
    resolver.answer(q="right")
    asking.wait_counts(open=0)
    asking.vm.qmp("cont")
    assert asking.read() == ["right"]


def test_handled_signals_do_not_end_or_repeat_a_call(asking):
    asking.serve(resolver := Scripted())
    asking.start("asker signals test")
    asking.wait_counts(pending=1)
    assert asking.outside.is_silent(QUIET)
    resolver.answer_all(lambda _: "yes")
    assert asking.read() == ["0 yes", "signalled"]
    assert resolver.asked == ["0"]


def test_a_killed_callers_question_comes_back_with_it(asking):
    asking.serve(resolver := Scripted())
    asking.start("ask q")
    asking.wait_counts(pending=1)
    with asking.vm.speculate() as attempt:
        asking.vm.agent.run("killall specvm-guest; while pidof specvm-guest; do sleep 0.01; done")
        attempt.fail()
    resolver.answer(q="yes")
    assert asking.read() == ["yes"]

    asking.start("ask gone")
    asking.wait_counts(pending=1)
    asking.vm.agent.run("killall specvm-guest")
    asking.wait_counts(pending=0)
    resolver.answer(gone="late")
    assert "late" not in asking.read()
    assert asking.run("ask q") == ["yes"]
