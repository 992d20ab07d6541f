# SPDX-License-Identifier: GPL-2.0-or-later
"""C programs that run in guests, a folder each."""
