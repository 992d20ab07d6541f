# SPDX-License-Identifier: GPL-2.0-or-later
"""Lists of secrets. A line that the guest might send as other bytes is refused."""

import codecs
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from specvm.verify.secret_lines import values_in

# Unicode calls these letters, marks and symbols, but they show nothing.
_BLANKS = re.compile("[ \u034f\u115f\u1160\u2800\u3164\ufe00-\ufe0f\uffa0]")
_UNDECODED = "\ufffd"
# That of UTF-8, read as Latin-1 and saved again.
_GARBLED_MARK = codecs.BOM_UTF8.decode("latin-1")


def read_secrets(
    file: Path, most_bytes: int, longest: int
) -> Iterator[tuple[int, tuple[bytes, ...]]]:
    """The number of each line, with the line and the values in it, in UTF-8.

    A line of more than `longest` characters is not taken apart.
    """
    with file.open("rb") as opened:
        content = opened.read(most_bytes + 1)
    if len(content) > most_bytes:
        raise ValueError(f"{file} is too large for a list of secrets")
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_wide else "utf-8", errors="replace")
    text = text.replace(_GARBLED_MARK, "\ufeff")
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        secret = line.strip("".join(filter(_is_invisible, set(line))))
        try:
            if fault := _fault(secret, is_wide):
                raise ValueError(fault)
            values = values_in(secret) - {secret} if len(secret) <= longest else set()
        except ValueError as error:
            raise ValueError(f"line {number} of {file} {error}") from None
        if secret:
            yield number, tuple(each.encode() for each in (secret, *sorted(values)))


def spellings(secret: bytes) -> set[bytes]:
    """An accent may be a character of its own, or not, and looks the same."""
    text = secret.decode(errors="surrogateescape")
    forms = (unicodedata.normalize(form, text) for form in ("NFC", "NFD"))
    return {secret, *(form.encode(errors="surrogateescape") for form in forms)}


def _is_invisible(character: str) -> bool:
    return not character.isprintable() or bool(_BLANKS.match(character))


def _fault(secret: str, is_wide: bool) -> str | None:
    # Nearly any bytes are valid UTF-16, also those of a UTF-8 file that was appended.
    if is_wide and not secret.isascii():
        return "is not plain ASCII, in a file that begins as UTF-16. Save the file as UTF-8"
    if _UNDECODED in secret:
        return "is in another encoding. Save the file as UTF-8"
    if "\0" in secret:
        return "has zero bytes, as UTF-16 and UTF-32 do. Save the file as UTF-8"
    if "\ufeff" in secret:
        return "has a byte order mark inside, as where files were joined. Begin a new line there"
    if odd := next((each for each in secret if not each.isprintable() and each != "\t"), None):
        return f"has the invisible character U+{ord(odd):04X} inside. Type that line anew"
    return None
