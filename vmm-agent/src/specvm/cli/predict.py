# SPDX-License-Identifier: GPL-2.0-or-later
"""The command that answers a guest's questions."""

import logging
import signal
from contextlib import suppress

import click

from specvm.cli.common import domain_argument, duration, names_option, open_vm, report, say
from specvm.predict.controller import MAX_RATE, check_answer_deadline, check_resolvers
from specvm.predict.resolver import Resolver, load_resolver


@click.command()
@domain_argument
@click.option(
    "--with",
    "chosen",
    type=load_resolver,
    multiple=True,
    required=True,
    metavar="RESOLVER",
    help="http:origin=URL, quorum:replica=URL,replica=URL, or another with its options.",
)
@names_option(
    "--ask-ahead",
    "NAME",
    "Let this resolver ask questions that may stem from a wrong prediction, so that "
    "dependent lookups overlap. Its servers then see those questions.",
)
@names_option(
    "--exempt",
    "CHANNEL",
    "An allowed channel that predictions do not hold either, and that may show a wrong one.",
)
@click.option("--exact", is_flag=True, help="Predict nothing: each question waits for its answer.")
@click.option(
    "--deadline",
    type=duration(check_answer_deadline),
    metavar="DURATION",
    help="How long a question waits for its answer, or for the next controller.  [default: 30s]",
)
@click.option(
    "--max-rate",
    type=click.IntRange(1, MAX_RATE),
    metavar="N",
    help="Questions a second, past which the guest gets an error.  [default: 10000]",
)
def predict(
    domain: str,
    chosen: tuple[tuple[str, Resolver], ...],
    ask_ahead: list[str],
    exempt: list[str],
    exact: bool,
    deadline: float | None,
    max_rate: int | None,
) -> None:
    """Answer the guest's questions, at first with predictions.

    Runs until it is interrupted or QEMU exits, and then prints each resolver's score.
    The domain needs 'specvm enable --predictions'.
    """
    resolvers = dict(chosen)
    ahead = set(ask_ahead)
    if len(resolvers) < len(chosen):
        raise click.UsageError("two resolvers have one name. Give one the option name=NAME")
    try:
        check_resolvers(resolvers, ahead)
    except ValueError as error:
        raise click.UsageError(str(error)) from error

    logging.basicConfig(format="specvm: %(message)s", level=logging.INFO)
    logging.getLogger("urllib3").setLevel(logging.ERROR)  # it warns of odd headers, at length
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A QMP socket serves one client, and the link does without it.
    with open_vm(domain) as vm:
        controller = vm.resolve(
            resolvers,
            ask_ahead=ahead,
            predict=not exact,
            deadline=deadline,
            max_rate=max_rate,
            exempt=exempt,
        )
    with controller, suppress(KeyboardInterrupt):
        say(f"{domain}: answering with {', '.join(resolvers)}")
        controller.wait()
    # A resolver that hangs holds up the exit, until a second signal.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    scores = controller.scores()
    lines = (f"{name}: {each.right} right, {each.wrong} wrong" for name, each in scores.items())
    report(scores, "\n".join(lines))


COMMANDS = (predict,)
