# SPDX-License-Identifier: GPL-2.0-or-later
"""A domain and its standby on two libvirt hosts.

QEMU alone keeps two sides from running. All that is here only sets a pair up, asks the
right party before one side goes on, and tidies up.
"""
