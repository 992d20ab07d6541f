# SPDX-License-Identifier: GPL-2.0-or-later
"""VMs from stock cloud images, without libvirt and without root."""
