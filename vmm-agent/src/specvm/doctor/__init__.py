# SPDX-License-Identifier: GPL-2.0-or-later
"""Whether a host can run speculative VMs. It only looks, and changes nothing."""
