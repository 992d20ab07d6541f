# SPDX-License-Identifier: GPL-2.0-or-later
"""A guest's questions and their predictions, step by step."""

import json
import re

import pytest

import specvm
from lab.host import LabError, wait_for
from lab.machines.vm import held_items
from tests.support.guests.asking import Scripted, asking_guest
from tests.support.observe import assert_held, open_ids, refusal
from tests.support.sampling import sampled
from tests.support.sentinels import assert_silent, assert_unanswered

pytestmark = pytest.mark.fresh(guest=asking_guest)


@pytest.mark.quick
def test_output_waits_for_the_real_answer(guest):
    guest.serve(resolver := Scripted(q="yes"))
    guest.start("ask q")
    assert_held(guest.vm, "out", guest.outside)
    resolver.answer(q="yes")
    assert guest.read() == ["yes"]


@pytest.mark.quick
def test_the_same_call_returns_the_real_answer(guest):
    guest.serve(resolver := Scripted(q="wrong"))
    before = guest.counts()
    guest.start("echo before; ask --verbose q | tee /tmp/seen")
    wait_for(lambda: "wrong" in guest.vm.agent.run("cat /tmp/seen; true"), "the guest's guess")
    resolver.answer(q="right")
    assert guest.read() == ["before", "specvm-guest: real answer, after a rollback", "right"]
    assert guest.vm.agent.run("cat /tmp/seen; rm /tmp/seen") == "right"
    assert resolver.asked == ["q"]
    after = guest.counts()
    assert (after.questions, after.wrong) == (before.questions + 1, before.wrong + 1)


def test_the_resolver_decides_what_is_equivalent(guest):
    resolver = Scripted(q="YES")
    resolver.equivalent = lambda predicted, real: predicted.lower() == real
    guest.serve(resolver)
    guest.start("ask q")
    guest.wait_counts(open=1)
    resolver.answer(q="yes")
    assert guest.read() == ["YES"]


@pytest.mark.parametrize("ahead", [False, True])
def test_a_question_from_a_wrong_prediction_is_asked_only_ahead(guest, ahead):
    guest.serve(resolver := Scripted(q="wrong", wrong="guess"), ahead=ahead)
    guest.start('ask "$(ask q)"')
    guest.wait_counts(open=2)
    assert held_items(guest.vm, "questions") == 1
    wait_for(lambda: len(resolver.asked) == 1 + ahead, "the questions")
    resolver.answer(q="right")

    # The guest's second question is at the place of the one that has been undone.
    wait_for(lambda: "right" in resolver.asked, "the question from the real answer")
    resolver.answer(wrong="late")
    wait_for(lambda: len(resolver.answered) == 1 + ahead, "the late answer")
    assert_silent(guest.vm, guest.outside)
    resolver.answer(right="done")
    assert guest.read() == ["done"]
    assert ("wrong" in resolver.asked) == ahead


def test_a_question_waits_for_the_operators_speculation(guest):
    guest.serve(resolver := Scripted())
    resolver.answer(kept="yes")
    with guest.vm.speculate() as attempt:
        guest.start("ask undone")
        guest.wait_counts(pending=1)
        attempt.fail()
    with guest.vm.speculate():
        guest.start("ask kept")
        guest.wait_counts(pending=1)
        assert_held(guest.vm, "questions", guest.outside)
        assert resolver.asked == []
    assert guest.read() == ["yes"]
    assert resolver.asked == ["kept"]


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize("wrong", sampled(["a", "b", "ab"], every=2))
def test_two_calls_wait_at_one_checkpoint(guest, order, wrong):
    guest.serve(Scripted()).close()
    guest.start("(ask a >/tmp/a & ask b >/tmp/b; wait); cat /tmp/a /tmp/b")
    guest.wait_counts(pending=2)
    resolver = Scripted(**{name: "wrong" if name in wrong else name.upper() for name in "ab"})
    guest.serve(resolver)
    guest.wait_counts(open=2)
    for left, name in zip((1, 0), order, strict=True):
        resolver.answer(**{name: name.upper()})
        guest.wait_counts(pending=left)
    assert guest.read() == ["A", "B"]
    assert sorted(resolver.asked) == ["a", "b"]


def test_an_answer_outlasts_the_operators_rollback(guest):
    guest.serve(resolver := Scripted())
    guest.start("ask q; touch /tmp/answered")
    guest.wait_counts(pending=1)
    with guest.vm.speculate() as attempt:
        resolver.answer(q="yes")
        guest.vm.agent.run("until rm /tmp/answered; do sleep 0.01; done")
        attempt.fail()
    assert guest.read() == ["yes"]
    assert resolver.asked == ["q"]


def test_the_operator_can_fail_a_prediction_but_not_commit_it(guest):
    guest.serve(resolver := Scripted(q="guess"))
    guest.start("ask q")
    guest.wait_counts(open=1)
    (prediction,) = guest.vm.status().open
    assert prediction.owner == "prediction"
    assert "only its controller" in refusal(guest.vm.commit, prediction.id)
    guest.vm.fail(prediction.id)
    guest.vm.agent.call("echo")
    assert_silent(guest.vm, guest.outside)
    assert open_ids(guest.vm) == []
    resolver.answer(q="real")
    assert guest.read() == ["real"]
    assert guest.counts().predicted == 1


def test_exact_waits_and_barrier_waits(guest):
    guest.serve(resolver := Scripted(p="guess", q="yes"))
    guest.start("ask --exact p; ask q; specvm-guest barrier; touch /tmp/passed")
    wait_for(lambda: resolver.asked, "the question")
    assert_silent(guest.vm, guest.outside)
    assert open_ids(guest.vm) == []
    resolver.answer(p="real")
    guest.wait_counts(open=1)
    waiter = "$(ps | awk '/[g]uest barrier$/ {print $1}')"
    wait_for(lambda: "specvm" in guest.vm.agent.run(f"cat /proc/{waiter}/wchan; :"), "the barrier")
    assert "passed" not in guest.vm.agent.run("ls /tmp")
    resolver.answer(q="yes")
    assert guest.read() == ["real", "yes"]
    assert guest.counts().predicted == 1
    guest.vm.agent.run("test -e /tmp/passed")


@pytest.mark.parametrize("which", ["newest", "oldest"])
def test_abort_goes_back_to_its_prediction(guest, which):
    guest.serve(resolver := Scripted(p="P", q="Q"), ahead=True)
    guest.start("ask --verbose p; ask --verbose q")
    guest.wait_counts(open=2)
    listed = json.loads(guest.vm.agent.run("specvm-guest open --json"))
    assert [each["owner"] for each in listed] == ["prediction"] * 2
    assert [each["id"] for each in listed] == open_ids(guest.vm)

    target = "newest" if which == "newest" else listed[0]["id"]
    guest.vm.agent.start("sh", f"specvm-guest abort {target}; touch /tmp/went-on")
    guest.wait_counts(open=int(which == "newest"))
    resolver.answer(p="P", q="Q")
    lines = guest.read()
    assert lines[1::2] == ["P", "Q"]
    assert "after a rollback" in lines[2 if which == "newest" else 0]
    assert "went-on" not in guest.vm.agent.run("ls /tmp")
    with pytest.raises(LabError, match="no such prediction"):
        guest.vm.agent.run(f"specvm-guest abort {target}")


@pytest.mark.parametrize("decision", ["commit", "fail"])
def test_predictions_make_way_for_the_operator(guest, decision):
    guest.serve(resolver := Scripted(p="wrong", q="wrong"), ahead=True)
    before = guest.counts()
    guest.start("ask p; ask q")
    guest.wait_counts(open=2)
    with guest.vm.speculate() as attempt:
        guest.vm.agent.run("touch /tmp/tried")
        resolver.answer(p="P")
        guest.wait_counts(questions=before.questions + 3)
        assert re.fullmatch(rf"{attempt.id} host \d+ ms", guest.vm.agent.run("specvm-guest open"))
        for target in (attempt.id, "newest"):
            with pytest.raises(LabError, match="no such prediction"):
                guest.vm.agent.run(f"specvm-guest abort {target}")
        assert guest.counts().wrong == before.wrong
        getattr(attempt, decision)()
    resolver.answer(q="Q")
    assert guest.read() == ["P", "Q"]
    assert bool(guest.vm.agent.run("rm /tmp/tried 2>&- && echo kept; true")) == (
        decision == "commit"
    )


def test_an_allowed_channel_is_held_and_replayed_unless_it_is_exempt(guest):
    guest.serve(resolver := Scripted(q="wrong"), exempt=[])
    guest.start("ask q | tee /tmp/seen")
    guest.wait_counts(open=1)
    request = guest.vm.agent.start(
        "sh", "until grep -s . /tmp/seen; do sleep 0.01; done; rm /tmp/seen"
    )
    wait_for(lambda: held_items(guest.vm, "agent"), "the agent's reply at the gate")
    assert_unanswered(guest.vm, request)
    resolver.answer(q="right")
    assert guest.vm.agent.result(request) == "right"
    assert guest.read() == ["right"]


def test_a_rule_lets_a_question_out_of_the_operators_speculation(guest):
    guest.serve(resolver := Scripted())
    resolver.answer(q="yes")
    with guest.vm.speculate(rules=[specvm.allow("questions")]):
        assert guest.vm.agent.run("specvm-guest ask test q") == "yes"


def test_calls_that_wait_together_are_not_predicted_for_ever(guest):
    guest.serve(Scripted()).close()
    guest.start("asker threads test 20")
    guest.wait_counts(pending=20)
    before = guest.counts()
    guest.serve(resolver := Scripted(**{str(number): "wrong" for number in range(20)}))
    guest.wait_counts(open=20)
    for left, number in enumerate(list(resolver.guesses)):
        resolver.answer(**{number: number})
        guest.wait_counts(pending=19 - left)
    assert sorted(guest.read()) == sorted(f"{number} {number}" for number in range(20))
    assert guest.counts().predicted - before.predicted < 2 * 20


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
def test_an_error_takes_back_the_prediction(guest, error, told):
    guest.serve(resolver := Scripted(q="guess"))
    guest.start("ask q")
    guest.wait_counts(open=1)
    resolver.answer(q=error)
    assert guest.read() == [f"specvm-guest: test: the resolver {told}", ""]


def test_the_deadline_takes_back_predictions_until_they_stop(guest):
    controller = guest.serve(Scripted(q="guess"), deadline=0.2)
    wrong = guest.counts().wrong

    def has_stopped():
        assert "before the host's deadline" in guest.run("ask q")[0]
        return not controller.scores()["test"].is_predicting

    wait_for(has_stopped, "predicting to stop")
    assert guest.counts().wrong > wrong


def test_a_paused_vm_gets_its_answer_when_it_goes_on(guest):
    guest.serve(resolver := Scripted(q="wrong"))
    guest.start("ask q")
    guest.wait_counts(open=1)
    guest.vm.qmp("stop")
    resolver.answer(q="right")
    guest.wait_counts(open=0)
    guest.vm.qmp("cont")
    assert guest.read() == ["right"]


def test_handled_signals_do_not_end_or_repeat_a_call(guest):
    guest.serve(resolver := Scripted())
    guest.start("asker signals test")
    guest.wait_counts(pending=1)
    guest.vm.agent.run("usleep 10000")  # ten of the asker's timers are due before this one
    assert_silent(guest.vm, guest.outside)
    resolver.answer_all(lambda _: "yes")
    assert guest.read() == ["0 yes", "signalled"]
    assert resolver.asked == ["0"]


def test_a_killed_callers_question_comes_back_with_it(guest):
    guest.serve(resolver := Scripted())
    guest.start("ask q")
    guest.wait_counts(pending=1)
    with guest.vm.speculate() as attempt:
        guest.vm.agent.run("killall specvm-guest; while pidof specvm-guest; do sleep 0.01; done")
        attempt.fail()
    resolver.answer(q="yes")
    assert guest.read() == ["yes"]

    guest.start("ask gone")
    guest.wait_counts(pending=1)
    guest.vm.agent.run("killall specvm-guest")
    guest.wait_counts(pending=0)
    resolver.answer(gone="late")
    assert "late" not in guest.read()
    assert guest.run("ask q") == ["yes"]
