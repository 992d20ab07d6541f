# SPDX-License-Identifier: GPL-2.0-or-later
"""Domains of libvirt. Its library is slow to load, so nothing imports these modules early."""
