# SPDX-License-Identifier: GPL-2.0-or-later
"""What a verifier is, and how a command line names one."""

import os
import re
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar, Self

from specvm import plugins
from specvm.verify.view import Epoch

ENTRY_POINTS = "specvm.verifiers"
PLACES = ("memory", "disks", "output")

State = dict[Hashable, Any]
Options = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Finding:
    """Both texts are logged, so they must not quote the guest's data.

    A finding recurs if the same verifier names the same `rule` again.
    """

    rule: str
    place: str = ""


@dataclass(frozen=True)
class Hold:
    """Asks that an interval, this or an earlier one, does not pass before more has been seen.

    It counts until the verifier has followed the next interval, and for a bounded time. When
    that is over the interval passes, unless there is a finding in `otherwise`.
    """

    epoch: int
    otherwise: Finding | None = None


class Verifier:
    """Override `check`, `follow` or both. Each worker process gets a pickled copy."""

    #: The option that "--with NAME:VALUE" stands for.
    main_option: ClassVar[str] = "file"

    @classmethod
    def from_options(cls, options: Options) -> Self:
        """By default, each KEY=VALUE is an argument of the class. ValueError refuses them."""
        try:
            return cls(**{key.replace("-", "_"): values[-1] for key, values in options.items()})
        except TypeError as error:
            raise ValueError(str(error)) from error

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def start(self) -> None:
        """Runs once in each worker, for what cannot be pickled."""

    def check(self, epoch: Epoch) -> Iterable[Finding]:
        """Looks at one interval alone. Workers do this for many intervals at once, in any order."""
        return ()

    def follow(self, epoch: Epoch, state: State) -> Iterable[Finding | Hold]:
        """Looks at each interval in the order of the VM's history.

        `state` is as the interval before has left it, also after a rollback. It is copied
        shallowly, so replace its values, and never change one in place.
        """
        return ()


def load(text: str) -> Verifier:
    """The verifier that "NAME", "NAME:VALUE" or "NAME:KEY=VALUE,..." stands for."""
    short = re.fullmatch(r"\s*([\w-]+)\s*[:=](?!\s*[\w-]+\s*=)(\s*\S.*)", text, re.S)
    if short and (_is_installed(short[1]) or not re.match(r"[A-Z]\w*([:,]|$)", short[2])):
        main_option = plugins.load(ENTRY_POINTS, short[1], Verifier).main_option
        text = f"{short[1]}:{main_option}={short[2]}"
    name, options = plugins.parse(text)
    return plugins.load(ENTRY_POINTS, name, Verifier).from_options(options)


def _is_installed(name: str) -> bool:
    return name.lower().replace("_", "-") in metadata.entry_points(group=ENTRY_POINTS).names


def expand_home(path: str | os.PathLike[str]) -> Path:
    """No shell has done that for a path in the middle of an option."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise ValueError(
            f"{Path(path).parts[0]} has no home folder. Give the whole path in place of {path}"
        ) from None


def check_places(places: Collection[str]) -> frozenset[str]:
    if not places or not set(places) <= set(PLACES):
        raise ValueError(f"scan must name some of {', '.join(PLACES)}, as in scan=disks+output")
    return frozenset(places)


def split_scan_options(
    name: str, options: Options, main_option: str, default: Collection[str]
) -> tuple[Sequence[str], Collection[str]]:
    """The files and the places to scan, from the options of a verifier that has no others."""
    if unknown := options.keys() - {main_option, "scan"}:
        raise ValueError(f"{name} has the options {main_option} and scan, and no {min(unknown)}")
    if not options.get(main_option):
        raise ValueError(f"{name} needs a file: --with {name}:FILE")
    if "scan" not in options:
        return options[main_option], default
    words = re.findall(r"[^+\s]+", " ".join(options["scan"]).lower())
    return options[main_option], ["disks" if word == "disk" else word for word in words]
