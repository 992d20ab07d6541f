# SPDX-License-Identifier: GPL-2.0-or-later
"""The resource agent ocf:specvm:domain. side.py says why it is safe."""
