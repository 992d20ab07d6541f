# SPDX-License-Identifier: GPL-2.0-or-later
"""Ways to a QEMU without libvirt: its monitor, a controller's link, and a bare process."""
