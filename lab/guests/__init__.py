# SPDX-License-Identifier: GPL-2.0-or-later
"""Kernels and images for guests, and the host's end of what runs in them."""
