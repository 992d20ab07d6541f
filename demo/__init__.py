# SPDX-License-Identifier: GPL-2.0-or-later
"""`make demo`. An act is a module with `def play(stage: Stage) -> None`, listed in __main__."""
