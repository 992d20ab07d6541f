# SPDX-License-Identifier: GPL-2.0-or-later
"""Makes a libvirt domain speculative and back, and recovers its journal from libvirt's hooks."""
