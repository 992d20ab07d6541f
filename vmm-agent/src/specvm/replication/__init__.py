# SPDX-License-Identifier: GPL-2.0-or-later
"""Replication and failover between two QEMUs, whatever has started them."""
