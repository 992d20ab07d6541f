# SPDX-License-Identifier: GPL-2.0-or-later
"""The way to libvirt: connections, monitors, a domain's XML and the host's files.

libvirt and lxml are slow to load, so what a bare QMP socket needs must not import these at its top.
"""
