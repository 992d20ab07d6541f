# SPDX-License-Identifier: GPL-2.0-or-later
"""The kinds of guest that tests ask for."""
