# SPDX-License-Identifier: GPL-2.0-or-later
"""Files, terminals, reboots and ssh in the guest."""
