"""The list of llama.cpp's architectures."""

import ast

from vlmconv.projectors import upstream


def test_the_list_is_that_of_llama_cpps_converter(llama_cpp_clone):
    module = ast.parse((llama_cpp_clone / "conversion" / "__init__.py").read_text("utf-8"))
    tables = {node.target.id: node.value for node in module.body if isinstance(node, ast.AnnAssign)}
    theirs = ast.literal_eval(tables["MMPROJ_MODEL_MAP"])
    assert sorted(theirs) == sorted([*upstream.ARCHITECTURES, *upstream.GENERATORS])
