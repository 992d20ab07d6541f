# SPDX-License-Identifier: GPL-2.0-or-later
"""Screens, sound and all else that a viewer is told."""
