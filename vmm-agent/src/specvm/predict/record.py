# SPDX-License-Identifier: GPL-2.0-or-later
"""Whether a resolver's predictions are good enough to act on."""

from collections import deque
from dataclasses import dataclass

WINDOW = 8
STOP_AT = 4
RESUME_AT = 1


@dataclass(frozen=True)
class Score:
    """`right` and `wrong` include the predictions that were held back."""

    right: int
    wrong: int
    is_predicting: bool


class Record:
    """Stops when half of the last predictions were wrong, until nearly all are right again."""

    def __init__(self) -> None:
        self.score = Score(0, 0, is_predicting=True)
        self._recent: deque[bool] = deque(maxlen=WINDOW)

    def add(self, was_right: bool) -> None:
        self._recent.append(was_right)
        misses = self._recent.count(False)
        self.score = Score(
            self.score.right + was_right,
            self.score.wrong + (not was_right),
            misses < STOP_AT if self.score.is_predicting else misses <= RESUME_AT,
        )
