# SPDX-License-Identifier: GPL-2.0-or-later
"""The specvm command and the Python library."""
