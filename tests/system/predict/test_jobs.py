# SPDX-License-Identifier: GPL-2.0-or-later
"""The examples, the command and the resolvers that come with it, against real web servers."""

import hashlib
import json
import random
from contextlib import ExitStack

import pytest

import specvm
from lab.guests.predictions import controller_process, specvm_predict
from lab.host import PATIENCE, REPOSITORY, wait_for
from lab.network.web import chain, web_server
from specvm.verify.secrets import Secrets
from tests.support.guests.asking import OUT, Scripted, asked_in, asking_guest, asking_machine
from tests.support.observe import assert_held, assert_kernel_is_healthy, open_ids
from tests.support.sampling import sampled
from tests.support.sentinels import settle

pytestmark = pytest.mark.fresh(guest=asking_guest)

LENGTH = 24
PAGES = chain("page", LENGTH, "real")
DECOYS = chain("decoy", LENGTH, "WRONG")
OUTPUT = b"".join(PAGES.values()).decode().splitlines()
JOB = "chain /page/0"


@pytest.fixture
def web():
    with web_server(PAGES | DECOYS, delay=0.01) as server:
        yield server


def fill(web, stale=()):
    """A cache whose copies of the pages in `stale` lead to the decoys."""
    cache = specvm.HttpCache([web.url], timeout=600)  # tests stall the server while the guest works
    web.pages |= {f"/page/{index}": b"/decoy/0\nWRONG\n" for index in stale}
    delay, web.delay = web.delay, 0
    for path in web.pages:
        cache.resolve(path.encode(), None)
    web.pages |= PAGES
    web.delay = delay
    web.asked.clear()
    return cache


STALE = {
    "right": (),
    "wrong": range(LENGTH),
    "mixed": random.Random(8).sample(range(LENGTH), 5),
}


@pytest.mark.parametrize("ahead", [False, True], ids=["careful", "ahead"])
@pytest.mark.parametrize("copies", ["off", *STALE])
@pytest.mark.thorough_cases("off-ahead", "right-careful", "wrong-careful")
def test_a_jobs_output_is_the_same_whatever_is_predicted(guest, web, copies, ahead):
    cache = fill(web, STALE.get(copies, ()))
    guest.serve(cache, "http", ahead=ahead, predict=copies != "off")
    before = guest.counts()
    with web.stalled():
        guest.start(JOB)
        # The guest gets to the end of whatever chain it is on.
        guest.wait_counts(
            pending=1 if copies == "off" else LENGTH + min(STALE[copies], default=-1) + 1
        )
    assert guest.read() == OUTPUT

    after = guest.counts()
    assert (after.predicted > before.predicted) == (copies != "off")
    assert (after.wrong > before.wrong) == (copies in ("wrong", "mixed"))
    if ahead:
        assert any(path in DECOYS for path in web.asked) == (copies in ("wrong", "mixed"))
    else:
        assert web.asked == list(PAGES)


def test_dependent_lookups_overlap(guest, web):
    guest.serve(fill(web), "http", ahead=True)
    with web.stalled():
        guest.start(JOB)
        wait_for(lambda: len(web.asked) == LENGTH, "all lookups to be under way at once")
        assert_held(guest.vm, "out", guest.outside)
    assert guest.read() == OUTPUT
    assert web.statuses[-LENGTH:] == [304] * LENGTH


def test_predicting_stops_until_it_improves(guest, web):
    controller = guest.serve(fill(web, range(LENGTH)), "http")
    before = guest.counts()
    with web.stalled():  # or each answer may overtake its prediction
        guest.start(JOB)
        wait_for(lambda: guest.counts().open, "the first prediction")
    assert guest.read() == OUTPUT
    assert controller.scores() == {"http": specvm.Score(0, LENGTH, is_predicting=False)}
    middle = guest.counts()
    assert 1 <= middle.wrong - before.wrong <= 4

    assert guest.run(JOB) == OUTPUT
    assert controller.scores()["http"] == specvm.Score(LENGTH, LENGTH, is_predicting=True)
    assert 0 < guest.counts().right - middle.right <= LENGTH - 7


def test_many_jobs_at_once_beside_an_operator(guest, web):
    chance = random.Random(8)
    guest.serve(fill(web, chance.sample(range(LENGTH), 3)), "http", ahead=True)
    guest.start(f"(for n in 1 2 3 4; do {JOB} >/tmp/job$n & done; wait); cat /tmp/job?")
    wait_for(lambda: web.asked, "the jobs to start")

    def let_it_run():
        for _ in range(chance.randrange(100)):
            settle(guest.vm)

    for _ in range(10):
        let_it_run()
        attempt = guest.vm.begin()
        let_it_run()
        chance.choice([attempt.commit, attempt.fail])()
    assert guest.read() == OUTPUT * 4
    assert_kernel_is_healthy(guest.vm)


@pytest.mark.parametrize("step", sampled(["idle", "asked", "predicted", "committing"], every=2))
def test_a_killed_controllers_successor_finishes_the_job(guest, web, step):
    options = ("--with", f"http:origin={web.url},timeout=10m", "--deadline", "10m")
    with specvm_predict(guest.vm, *options) as first:
        if step in ("predicted", "committing"):
            web.pages["/page/20"] = b"/decoy/0\nWRONG\n"
            assert "WRONG" in guest.run(JOB)
            web.pages |= PAGES
        web.asked.clear()
        web.may_reply.clear()
        if step != "idle":
            guest.start(JOB)
            guest.wait_counts(pending=1 if step == "asked" else 21 + LENGTH)
        if step == "committing":
            web.may_reply.set()
            wait_for(lambda: len(web.asked) > 3, "the first commits")
        first.kill()
        guest.wait_counts(controller=False, open=0)
    if step == "idle":
        guest.start(JOB)
    web.may_reply.set()
    with specvm_predict(guest.vm, *options):
        assert guest.read() == OUTPUT
    assert set(web.asked) == set(PAGES)


def test_without_a_successor_the_call_fails(guest, web):
    controller = guest.serve(fill(web, [0]), "http", deadline=1)
    with web.stalled():
        guest.start(JOB)
        wait_for(lambda: web.asked, "the question")
        controller.close()
        (error,) = guest.read()
    assert "nobody answers" in error or "deadline" in error
    assert "Run 'specvm predict' on the host" in guest.run(JOB)[0]


def test_a_signal_ends_the_command_while_its_origin_hangs(guest, web):
    options = ("--with", f"http:origin={web.url},timeout=10m")
    with specvm_predict(guest.vm, *options) as process, web.stalled():
        guest.start("chain /page/23")
        wait_for(lambda: web.asked, "the question")
        process.terminate()
        assert process.wait(PATIENCE / 2) == 0
    guest.serve(specvm.HttpCache([web.url]), "http")
    assert guest.read() == OUTPUT[-2:]


def test_the_command_reports_its_score(guest, web):
    options = (
        "--json",
        "--with",
        f"HTTP: origin = {web.url}/page/, name=pages",
        "--ask-ahead=pages",
    )
    with specvm_predict(guest.vm, *options) as process:
        for question in ("/3", f"{web.url}/page/3"):
            assert guest.run(f"echo {question} | specvm-guest ask pages -") == OUTPUT[6:8]
        assert "no resolver of that name: it has pages" in guest.run("ask q")[0]
        assert "reaches only" in guest.run(f"specvm-guest ask pages {web.url}/decoy/0")[0]
        process.terminate()
        report, _ = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0
    assert json.loads(report) == {"pages": {"right": 1, "wrong": 0, "is-predicting": True}}


@pytest.mark.parametrize("first", ["agreed", "WRONG"])
def test_the_first_reply_runs_ahead_of_the_quorum(guest, first):
    with ExitStack() as stack:
        replicas = [
            stack.enter_context(web_server({"/key": f"{value}\n".encode()}))
            for value in (first, "agreed", "agreed")
        ]
        guest.serve(specvm.Quorum([each.url for each in replicas], timeout=600))
        with replicas[1].stalled(), replicas[2].stalled():
            guest.start("specvm-guest ask test /key | tee /tmp/seen")
            assert_held(guest.vm, "out", guest.outside)
            assert guest.vm.agent.run("until grep . /tmp/seen; do sleep 0.01; done") == first
        assert guest.read() == ["agreed"]


def test_the_example_controller(guest, tmp_path):
    example = REPOSITORY / "examples/predict/digests.py"
    with controller_process(guest.vm, example, guest.vm.spare_qmp, tmp_path):
        for content in (b"one", b"one", b"two"):
            (tmp_path / "file").write_bytes(content)
            digest = hashlib.sha256(content).hexdigest()
            assert guest.run("specvm-guest ask digest file; echo") == [digest]
        assert "no such file" in guest.run("specvm-guest ask digest ../file")[0]


@pytest.mark.thorough
def test_questions_pass_a_verifier_even_when_asked_ahead(launch, web):
    """In a VM of its own, which a finding that recurs leaves paused."""
    leak = "specvm-guest ask http /planted-$((1234 * 5678))"
    incidents = []
    scan = Secrets({"the secret": b"planted-7006652"})
    with asked_in(launch(asking_machine())) as asking:
        asking.serve(fill(web, STALE["mixed"]), "http", ahead=True)
        asking.run(leak)
        assert web.asked.pop() == "/planted-7006652"

        with asking.vm.verify([scan], workers=1, on_incident=incidents.append):
            asking.vm.agent.start("sh", f"{JOB} >/tmp/job; cat /tmp/job >{OUT}")
            assert [asking.outside.receive() for _ in OUTPUT] == OUTPUT
            asking.vm.agent.start("sh", leak)
            wait_for(lambda: incidents, "the finding")
            asking.vm.qmp("stop")  # or it may try again once nobody verifies it
    assert web.asked == list(PAGES)


def test_a_guest_cannot_abort_a_verifiers_epoch(guest):
    guest.serve(resolver := Scripted(q="yes"))
    with guest.vm.verify([Secrets({"a secret": b"never-there"})], workers=1):
        guest.start("mkfifo /go; ask q; cat /go; specvm-guest abort newest; ask --exact last")
        guest.wait_counts(open=1)
        (prediction,) = open_ids(guest.vm)
        wait_for(lambda: guest.vm.status().marks["explicit"].current > prediction, "an epoch")
        guest.vm.agent.start("sh", "until [ -p /go ]; do :; done; : >/go")
        guest.wait_counts(open=1, pending=2)
        resolver.answer(q="yes", last="done")
        refusal = "specvm-guest: that would undo a speculation of the host's own."
        assert guest.read() == ["yes", refusal, "done"]
