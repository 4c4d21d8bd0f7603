import ast
from graphlib import TopologicalSorter

from testkit.support import ROOT


def test_no_circle_of_imports():
    """Also of those inside functions and for types. Importing a submodule is not importing its package."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("vlmconv/sources/**/*.py")
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    graph = {
        name: {
            whole if (whole := f"{node.module}.{alias.name}") in paths else node.module
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }
        for name, path in paths.items()
    }
    order = list(TopologicalSorter(graph).static_order())
    assert order.index("vlmconv.sources.checkpoint") < order.index("vlmconv.sources.lora.adapter")
