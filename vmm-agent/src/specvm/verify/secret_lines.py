# SPDX-License-Identifier: GPL-2.0-or-later
"""The values in a line that has more than a secret: a name, quotes, a label or a comment.

A secret can look like any of these, so the whole line stays one. A part of it becomes one
only in quotes of its own or if it looks random: a common word would stop a harmless guest.
"""

import re
from collections.abc import Iterator

_QUOTES = "\"'`\u2018\u2019\u201c\u201d"
_COMMENT = re.compile(r"\s+#.*")
_QUOTED = re.compile(rf"([{_QUOTES}])(.*?)[{_QUOTES}][,;]?(?:{_COMMENT.pattern})?")
# The = that pads base64 has no value after it.
_SETTING = re.compile(
    rf"(?P<export>export\s+)?(?P<quote>[{_QUOTES}])?(?P<name>[A-Za-z_][\w.-]*)(?(quote)[{_QUOTES}])"
    r"(?P<sign>=(?![=\s,;])|\s+=\s*|:\s+)(?P<value>.+)"
)
_MORE_SETTINGS = re.compile(r"[;\s]\w+=")
_WORD = re.compile(rf"(?:([\w.-]+)(=(?!=*(?![\w+/]))|:(?!//)))?([^\s,;&{_QUOTES}]+)")
_SECRET_NAME = re.compile(r"pass|pwd|secret|token|key", re.IGNORECASE)
_PUBLIC_NAME = re.compile(r"(host|server|source|database|catalog|name|user)$", re.IGNORECASE)
_SWITCH = re.compile(r"true|false|yes|no|on|off|null|none|\d?", re.IGNORECASE)
_URL_WITH_PASSWORD = re.compile(r"://[^/@]*:[^/@]+@")

_UNCLEAR = (
    "may be more than its secret. Put the secret alone on the line, or remove the line if it "
    "has none. Put quotes around a line that is all secret"
)


def values_in(line: str) -> set[str]:
    """Raises `ValueError`, without quoting it, if the line leaves open what to look for."""
    if setting := _SETTING.fullmatch(line):
        return set(_values_of_setting(setting))
    bare = _unwrap(line)
    words = set(_random_words(bare))
    if _QUOTED.fullmatch(line):
        return {bare, *words}
    if bare != line and _looks_random(bare):
        words.add(bare)
    if not words and (bare != line or "\t" in line):
        raise ValueError(_UNCLEAR)
    return words


def _values_of_setting(setting: re.Match[str]) -> Iterator[str]:
    name, value = setting["name"], _unwrap(setting["value"])
    is_connection_string = _MORE_SETTINGS.search(value) and not _QUOTED.fullmatch(setting["value"])
    # A bare "abc=def" may as well be a password with a = in it.
    is_bare = setting[0] == f"{name}={value}" and "\t" not in value
    has_name = not is_bare or name.isupper() or _SECRET_NAME.search(name)
    if is_connection_string:
        yield from _random_words(setting[0].removeprefix(setting["export"] or ""))
    elif _looks_random(value):
        yield value
        yield from _random_words(value)
    elif has_name and not _SWITCH.fullmatch(value):
        raise ValueError(_UNCLEAR)


def _unwrap(text: str) -> str:
    """Without its quotes and its comment."""
    if not (quoted := _QUOTED.fullmatch(text)):
        return _COMMENT.sub("", text)
    if quoted[1] == '"' and "\\" in quoted[2]:
        raise ValueError(
            "has a backslash in double quotes, which may be an escape. Put the secret, as the "
            "guest has it, in single quotes"
        )
    return quoted[2]


def _random_words(text: str) -> Iterator[str]:
    for name, sign, word in _WORD.findall(re.sub(r"\?(?=\w+=)", " ", text)):
        if sign == ":" and _looks_random(name):
            yield name
        if _looks_random(word) and not _PUBLIC_NAME.search(name):
            yield word


def _looks_random(text: str) -> bool:
    runs = re.findall(r"[A-Za-z0-9]{12,}", text)
    return bool(_URL_WITH_PASSWORD.search(text)) or any(
        re.search(r"\d[A-Za-z]", run) or (len(run) >= 16 and re.search(r"\d|[a-z][A-Z]", run))
        for run in runs
    )
