"""The Python package's modules form layers: none imports itself by way of others."""

import ast
import graphlib
import importlib.util

from jobs import ROOT

SOURCES = ROOT / "python"


def module_name(path):
    return ".".join(path.relative_to(SOURCES).with_suffix("").parts).removesuffix(".__init__")


def imports_of(path, modules):
    """Imports inside functions and under TYPE_CHECKING count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), module_name(path.parent))
            for alias in node.names:
                yield submodule if (submodule := f"{source}.{alias.name}") in modules else source


def test_the_import_graph_has_no_cycle():
    paths = {module_name(path): path for path in (SOURCES / "covey").rglob("*.py")}
    modules = {*paths, "covey._core"}
    graph = {name: set(imports_of(path, modules)) & modules for name, path in paths.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # Its CycleError names the modules of a cycle.
    assert order.index("covey._core") < order.index("covey.torch._binding") < order.index("covey.torch")
