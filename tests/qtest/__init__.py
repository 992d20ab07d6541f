# SPDX-License-Identifier: GPL-2.0-or-later
"""Tests without a guest system. They play the guest through lab.qtest, and step the clock."""
