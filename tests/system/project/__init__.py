# SPDX-License-Identifier: GPL-2.0-or-later
"""The build, the manual, packages and stored formats."""
