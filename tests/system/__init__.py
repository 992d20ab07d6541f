# SPDX-License-Identifier: GPL-2.0-or-later
"""Tests with real guests, hosts and clients, in a folder for each feature."""
