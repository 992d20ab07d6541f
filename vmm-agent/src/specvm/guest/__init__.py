# SPDX-License-Identifier: GPL-2.0-or-later
"""Commands, terminals and files in the guest, through qemu-guest-agent or ssh."""
