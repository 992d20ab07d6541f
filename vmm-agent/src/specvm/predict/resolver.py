# SPDX-License-Identifier: GPL-2.0-or-later
"""What a resolver is, and how a command line names one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from specvm import plugins
from specvm.errors import Error

ENTRY_POINTS = "specvm.resolvers"
MAX_ANSWER = 1 << 20

Guess = Callable[[bytes], None]
Options = Mapping[str, Sequence[str]]


class ResolveError(Error):
    """A resolver cannot get the answer. The guest sees the message."""


class RefusedError(ResolveError):
    """A resolver does not take the question."""


class Resolver(ABC):
    """Answers one kind of question. Its methods run in several threads at once.

    Questions come from the guest, and cannot be trusted.
    """

    only_reads = False
    """Whether asking changes nothing outside. Only then may an operator let it ask ahead."""

    concurrency = 64
    """How many calls of `resolve` may be under way."""

    @classmethod
    def from_options(cls, options: Options) -> Self:
        """Make one for --with NAME:KEY=VALUE. Raises ValueError for a bad option."""
        check_options(options)
        return cls()

    def predict(self, question: bytes) -> bytes | None:
        """The likely answer, from what is at hand. All questions wait while this runs.

        The question may stem from a wrong prediction, so nobody outside may learn of it.
        """
        return None

    @abstractmethod
    def resolve(self, question: bytes, guess: Guess) -> bytes:
        """Get the real answer, or raise `ResolveError`. The same question may come again.

        If `predict` had nothing, the first call of `guess` makes the prediction.
        """

    def equivalent(self, predicted: bytes, real: bytes) -> bool:
        """Whether the guest may keep what it has done with `predicted`."""
        return predicted == real

    def close(self) -> None:  # noqa: B027
        """The controller has ended. Calls of `resolve` may still be under way."""


def check_options(options: Options, *known: str) -> None:
    if unknown := sorted(set(options) - set(known)):
        raise ValueError(f"unknown option '{unknown[0]}'. It takes {', '.join([*known, 'name'])}")


def load_resolver(text: str) -> tuple[str, Resolver]:
    """The resolver that "KIND:KEY=VALUE,..." describes, and the guest's name for it."""
    kind, options = plugins.parse(text)
    found = plugins.load(ENTRY_POINTS, kind, Resolver)  # type: ignore[type-abstract]
    name = options.pop("name", [kind.rpartition(":")[2].lower()])[-1]
    try:
        return name, found.from_options(options)
    except ValueError as error:
        raise ValueError(f"{kind}: {error}") from error
