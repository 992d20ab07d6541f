# SPDX-License-Identifier: GPL-2.0-or-later
"""Domains under a real libvirt."""
