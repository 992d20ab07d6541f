# SPDX-License-Identifier: GPL-2.0-or-later
"""Decodes what qemu-guest-agent sends in base64, such as the output of `specvm try`.

An interval can end anywhere in a reply, and a reply anywhere in the output.
"""

import base64
import re
from typing import NamedTuple

from specvm.guest.command import OUTPUT_MARKS

_NAMES = dict(zip(OUTPUT_MARKS, ("output", "error output"), strict=True))
_START = re.compile(
    rb'"(?:buf-b64|out-data|err-data)": ?"|"return": ?(%d|%d)\}' % OUTPUT_MARKS,
)
_LONGEST_START = 32
_DIGITS = re.compile(rb"[A-Za-z0-9+/]*")


class Decoder(NamedTuple):
    """How far one channel has been read."""

    mark: int = OUTPUT_MARKS[0]
    is_in_data: bool = False
    rest: bytes = b""  # what the next bytes may complete

    def feed(self, new: bytes) -> tuple["Decoder", list[tuple[str, bytes]]]:
        """The next state, and the new data with the name of the output that it continues."""
        mark, is_in_data, rest = self
        text, at, found = rest + new, 0, []
        known = len(_decode(rest)) if is_in_data else 0
        while True:
            if is_in_data:
                digits = _DIGITS.match(text, at)
                assert digits
                if data := _decode(digits[0])[known:]:
                    found.append((f"a command's {_NAMES[mark]}", data))
                at, known = digits.end(), 0
                if at == len(text):
                    return Decoder(mark, True, text[at - len(digits[0]) % 4 :]), found
            if not (start := _START.search(text, at)):
                return Decoder(mark, False, text[at:][-_LONGEST_START:]), found
            mark, is_in_data, at = int(start[1] or mark), not start[1], start.end()


def _decode(digits: bytes) -> bytes:
    """Every whole byte, also of an unfinished group."""
    return base64.b64decode(digits + b"A" * (-len(digits) % 4))[: len(digits) * 3 // 4]
