# SPDX-License-Identifier: GPL-2.0-or-later
"""The parts of `specvm try`: carry out a plan in a speculation, then commit or roll back."""
