# SPDX-License-Identifier: GPL-2.0-or-later
"""Restore points, and the forks, races and exports that start from them."""
