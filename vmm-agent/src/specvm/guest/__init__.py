# SPDX-License-Identifier: GPL-2.0-or-later
"""Running commands in the guest, through qemu-guest-agent."""
