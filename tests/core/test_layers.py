import ast
import re

import vlmconv
from tests.support import ROOT

LAYERS = [
    {"errors", "text", "findings", "extras", "discovery", "cores", "tensor", "config"},
    {"sources"},
    {"mmproj"},
    {"quant"},
    {"writing", "conversion"},
    {"families", "running", "verification", "calibration"},
    {"api"},
    {"locking"},
    {"cli", "__init__", "__main__"},
]
RANK = {name: rank for rank, layer in enumerate(LAYERS) for name in layer}


def imports():
    for path in sorted((ROOT / "vlmconv").rglob("*.py")):
        name = path.relative_to(ROOT / "vlmconv").with_suffix("")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom | ast.Import):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((name, (prefix + alias.name).split(".")) for alias in node.names)


def test_imports_point_one_way():
    inner = [(name, module) for name, module in imports() if module[0] == "vlmconv" and module[1] != "__version__"]
    assert [(name, module) for name, module in inner if RANK[module[1]] > RANK[name.parts[0]]] == []


def test_references_share_nothing_with_converters():
    checkers = [(name, module) for name, module in imports() if name.parts[0] == "verification"]
    assert [pair for pair in checkers if pair[1][:2] in (["vlmconv", "families"], ["vlmconv", "conversion"])] == []


def test_every_public_name_resolves_is_typed_and_is_documented():
    source, docs = (ROOT / "vlmconv/__init__.py").read_text(), (ROOT / "docs/api.md").read_text()
    for name in vlmconv.__all__:
        assert getattr(vlmconv, name).__name__ == name
        assert f"{name} as {name}" in source
        assert re.search(rf"`{name}\b", docs), name
