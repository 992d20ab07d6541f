# SPDX-License-Identifier: GPL-2.0-or-later
"""The product's tests. docs/testing.md says how to run and write them."""
