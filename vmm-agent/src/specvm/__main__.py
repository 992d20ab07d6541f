# SPDX-License-Identifier: GPL-2.0-or-later
"""`python -m specvm` is the specvm command."""

from specvm.cli import main

main()
