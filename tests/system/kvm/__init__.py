# SPDX-License-Identifier: GPL-2.0-or-later
"""KVM and the host module, in an emulated host if need be."""
