import ast
import re

import vlmconv
from testkit.support import ROOT, process

LAYERS = [
    {"core"},
    {"sources"},
    {"mmproj"},
    {"projectors", "metadata"},
    {"quant", "preprocessing"},
    {"writing", "conversion"},
    {"runtime", "serving", "text_models"},
    {"quant.calibration"},
    {"verification", "exporting"},
    {"families"},
    {"pipeline"},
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


def rank(parts):
    return RANK.get(".".join(parts[:2]), RANK[parts[0]])


def test_imports_point_one_way():
    inner = [(name, module) for name, module in imports() if module[0] == "vlmconv" and module[1] != "__version__"]
    assert [(name, module) for name, module in inner if rank(module[1:]) > rank(name.parts)] == []


def is_converter(parts):
    return "conversion" in parts or "towers" in parts or any(re.fullmatch(r"convert(_\w+)?", part) for part in parts)


def is_reference(parts):
    return "verification" in parts or any(re.fullmatch(r"references?(_\w+)?|network", part) for part in parts)


def test_references_and_converters_share_only_the_declaration():
    family = [(name.parts, module) for name, module in imports() if name.parts[0] in ("families", "runtime")]
    family += [(name.parts, module) for name, module in imports() if "references" in name.parts[:2]]
    family = [pair for pair in family if pair[1][0] == "vlmconv" and pair[1][1:3] != ["conversion", "choosing"]]
    assert any(is_reference(name) for name, _ in family) and any(is_converter(name) for name, _ in family)
    assert [(name, module) for name, module in family if not is_converter(name) and is_converter(module)] == []
    assert [(name, module) for name, module in family if is_converter(name) and is_reference(module)] == []


def test_a_conversion_imports_only_its_own_family(tiny):
    script = "import sys, vlmconv; vlmconv.plan(sys.argv[1]); print(*sys.modules)"
    modules = process("-c", script, tiny.save()).out.split()
    inside = [name for name in modules if re.match(r"vlmconv\.families\.(?!shared)\w+\.", name)]
    assert inside == ["vlmconv.families.internvl.convert"]
    assert "vlmconv.projectors.graphs.pixtral" not in modules


def test_every_public_name_resolves_is_typed_and_is_documented():
    source, docs = (ROOT / "vlmconv/__init__.pyi").read_text(), (ROOT / "docs/api.md").read_text()
    for name in vlmconv.__all__:
        assert getattr(vlmconv, name).__name__ == name
        assert f"{name} as {name}" in source
        assert re.search(rf"`{name}\b", docs), name


def test_geometries_share_nothing_with_references_or_converters():
    own = [pair for pair in imports() if "preprocessing" in pair[0].parts or pair[0].match("families/*/geometry")]
    assert own and [pair for pair in own if is_reference(pair[1]) or is_converter(pair[1])] == []
    checkers = [pair for pair in imports() if is_reference(pair[0].parts) and "families" in pair[0].parts]
    assert [pair for pair in checkers if pair[1][1:2] == ["preprocessing"]] == []


def test_tests_and_tools_share_only_the_test_kit():
    banned = {"tests": r"tools|tests\S*\.test_", "tools": r"tests", "testkit": r"tests|tools"}
    for folder, names in banned.items():
        pattern = re.compile(rf"^ *(from|import) ({names})", re.MULTILINE)
        assert [path for path in (ROOT / folder).rglob("*.py") if pattern.search(path.read_text())] == []
