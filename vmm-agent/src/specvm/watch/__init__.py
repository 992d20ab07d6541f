# SPDX-License-Identifier: GPL-2.0-or-later
"""The status of many VMs at once, for `specvm top` and for Prometheus."""
