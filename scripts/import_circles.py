# SPDX-License-Identifier: GPL-2.0-or-later
"""A contract for import-linter. Its own for circles overlooks those through an __init__.py."""

from graphlib import CycleError, TopologicalSorter
from typing import Any

from grimp import ImportGraph
from importlinter.application import output
from importlinter.domain.contract import Contract, ContractCheck


class NoCircles(Contract):
    """Imports inside functions, and those for type checking, count too."""

    def check(self, graph: ImportGraph, verbose: bool, **_: Any) -> ContractCheck:
        importers = {
            module: graph.find_modules_that_directly_import(module) for module in graph.modules
        }
        try:
            TopologicalSorter(importers).prepare()
        except CycleError as error:
            return ContractCheck(kept=False, metadata={"circle": error.args[1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check: ContractCheck) -> None:
        output.print_error(" -> ".join(check.metadata["circle"]))
