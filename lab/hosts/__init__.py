# SPDX-License-Identifier: GPL-2.0-or-later
"""Hosts for guests: replicating pairs, libvirt servers and an emulated KVM host."""
