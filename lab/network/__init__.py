# SPDX-License-Identifier: GPL-2.0-or-later
"""Private networks, and the clients and servers that a guest talks to."""
