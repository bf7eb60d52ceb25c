"""A contract for import-linter, which `make lint` runs: packages import each other through __init__.py."""

import re

from importlinter import Contract, ContractCheck, output


def package_of(module):
    parts = module.split(".")
    return parts[:2] if parts[0] == "harness" else parts[:1]


class ThroughInit(Contract):
    def check(self, graph, verbose):
        packages = {module for module in graph.modules if graph.find_children(module)}
        wrong = [
            f"{importer}, line {detail['line_number']}: {detail['line_contents']}"
            for importer in sorted(graph.modules)
            for imported in graph.find_modules_directly_imported_by(importer)
            if package_of(imported) != package_of(importer)
            for detail in graph.get_import_details(importer=importer, imported=imported)
            if not self._through_init(graph, imported, detail["line_contents"], packages)
        ]
        return ContractCheck(kept=not wrong, metadata={"wrong": wrong})

    def _through_init(self, graph, imported, line, packages):
        """A module counts only if its package's __init__.py exports it, as `reference` does with `ops`."""
        parent = imported.rpartition(".")[0]
        exports = graph.get_import_details(importer=parent, imported=imported) if parent else []
        pattern = rf"from {re.escape(parent)} import "
        lines = (line, *(detail["line_contents"] for detail in exports))
        matches = [bool(re.match(pattern, text)) for text in lines]
        return imported in packages or (matches[0] and any(matches[1:]))

    def render_broken_contract(self, check):
        for line in check.metadata["wrong"]:
            output.print_error(line)
        output.print_error("Export the name in that package's __init__.py, and import it from there.")
