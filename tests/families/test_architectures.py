"""The list of llama.cpp's architectures, and the count of those that vlmconv takes."""

import ast

from tools import architectures
from vlmconv.projectors import upstream


def test_the_list_is_that_of_llama_cpps_converter(llama_cpp_clone):
    module = ast.parse((llama_cpp_clone / "conversion" / "__init__.py").read_text("utf-8"))
    tables = {node.target.id: node.value for node in module.body if isinstance(node, ast.AnnAssign)}
    theirs = ast.literal_eval(tables["MMPROJ_MODEL_MAP"])
    assert sorted(theirs) == sorted([*upstream.ARCHITECTURES, *upstream.GENERATORS])


def test_the_count_tells_checked_unchecked_and_missing_names_apart(monkeypatch):
    """`test_registry` holds the docs to the count of the whole list."""
    names = {"SmolVLMForConditionalGeneration", "YoutuVLForConditionalGeneration", "OwlModel"}
    monkeypatch.setattr(architectures, "ARCHITECTURES", frozenset(names))
    text = " ".join(architectures.summary().split())
    assert "takes 2 of the 3 " in text and " 1 have a reference" in text and text.endswith("It lacks `OwlModel`.")
