# SPDX-License-Identifier: GPL-2.0-or-later
"""Check each interval of a VM before any of it gets out. See docs/verify.md."""

from specvm.verify.controller import Controller, Settings
from specvm.verify.evidence import Incident
from specvm.verify.rules import Yara
from specvm.verify.seams import write_seams
from specvm.verify.secrets import Secrets
from specvm.verify.streams import Piece, reassemble
from specvm.verify.verifier import Finding, Hold, State, Verifier
from specvm.verify.view import Epoch, Erasure, Region

__all__ = [
    "Controller",
    "Epoch",
    "Erasure",
    "Finding",
    "Hold",
    "Incident",
    "Piece",
    "Region",
    "Secrets",
    "Settings",
    "State",
    "Verifier",
    "Yara",
    "reassemble",
    "write_seams",
]
