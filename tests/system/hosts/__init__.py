# SPDX-License-Identifier: GPL-2.0-or-later
"""specvm on the servers of its users: the package, systemd, SSH and Pacemaker."""
