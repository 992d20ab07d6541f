# SPDX-License-Identifier: GPL-2.0-or-later
"""The speculation object in a domain's <qemu:commandline>, where QEMU itself enforces it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import libvirt

from specvm.errors import DomainError
from specvm.qemu.options import Pairs, format_option, parse_option
from specvm.virt.document import Element, arguments, parse, set_arguments

_TYPE_KEYS = {"-object": "qom-type", "-device": "driver"}
_LISTS = ("allow", "early-replica", "early-explicit")
TRUE = ("on", "yes", "true", "y")


@dataclass(frozen=True)
class Settings:
    """The object's properties. `others` has the rest, as they are written after an "="."""

    journal: str | None = None
    xsync: bool = False
    rollback: bool = True
    allow: tuple[str, ...] = ()
    early_replica: tuple[str, ...] = ()
    early_explicit: tuple[str, ...] = ()
    others: Mapping[str, str] = field(default_factory=lambda: {"id": "spec"})

    @property
    def uses_module(self) -> bool:
        return self.others.get("ram-backend") == "module"


def _parse_argument(text: str, type_key: str) -> Pairs:
    try:
        return parse_option(text, type_key)
    except ValueError:
        raise DomainError(
            f"<qemu:arg value={text[:60]!r}> is not valid JSON. Mend it with 'virsh edit'."
        ) from None


def options(root: Element, option: str) -> Iterator[tuple[int, str, Pairs]]:
    """Each -object or -device: its index among the arguments, its type and its properties."""
    words, type_key = arguments(root), _TYPE_KEYS[option]
    for index, word in enumerate(words[:-1]):
        if word in (option, f"-{option}"):
            pairs = _parse_argument(words[index + 1], type_key)
            yield index, dict(pairs).get(type_key, ""), [p for p in pairs if p[0] != type_key]


def find_option(root: Element, option: str, kind: str) -> Pairs | None:
    return next((pairs for _, found, pairs in options(root, option) if found == kind), None)


def set_option(root: Element, option: str, kind: str, value: str | None) -> None:
    """Replace the -object or -device of that type, add it, or with None remove it."""
    words = arguments(root)
    index = next((at for at, found, _ in options(root, option) if found == kind), len(words))
    words[index : index + 2] = [] if value is None else [option, value]
    set_arguments(root, words)


def read_settings(root: Element) -> Settings | None:
    """None if the domain is not speculative."""
    pairs = find_option(root, "-object", "speculation")
    if pairs is None:
        return None
    others = {key: value for key, value in pairs if key not in _LISTS}
    allow, replica, explicit = (tuple(v for key, v in pairs if key == name) for name in _LISTS)
    return Settings(
        journal=others.pop("journal", None),
        xsync=others.pop("xsync", "off") in TRUE,
        rollback=others.pop("rollback", "on") in TRUE,
        allow=allow,
        early_replica=replica,
        early_explicit=explicit,
        others=others,
    )


def runs_speculatively(domain: libvirt.virDomain) -> bool:
    return bool(domain.isActive()) and read_settings(parse(domain.XMLDesc())) is not None


def write_settings(root: Element, settings: Settings | None) -> None:
    if settings is None:
        set_option(root, "-object", "speculation", None)
    elif settings != read_settings(root):
        pairs = list(settings.others.items())
        pairs += [("journal", settings.journal)] if settings.journal else []
        pairs += [("xsync", "on")] if settings.xsync else []
        pairs += [] if settings.rollback else [("rollback", "off")]
        lists = (settings.allow, settings.early_replica, settings.early_explicit)
        pairs += [(key, each) for key, values in zip(_LISTS, lists, strict=True) for each in values]
        set_option(root, "-object", "speculation", format_option("speculation", pairs))
