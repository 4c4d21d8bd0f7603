import os
import re
from pathlib import Path

import pytest

from vlmconv.core.declaration import Affects
from vlmconv.core.registry import built_in_models

DECLARED = sorted({known for model in built_in_models() for known in model.differences}, key=repr)
PLACE = re.compile(r"([\w/.-]+):\d+ \(([\w:]+)\)")


def test_every_difference_names_its_place_in_llama_cpp():
    assert [known.name for known in DECLARED if not PLACE.search(known.source)] == []


def test_those_places_exist():
    """Lines move from build to build, so only files and functions are looked up."""
    if not (clone := os.environ.get("VLMCONV_LLAMA_CPP_CLONE")):
        pytest.skip("set VLMCONV_LLAMA_CPP_CLONE")
    for known in DECLARED:
        for file, function in PLACE.findall(known.source):
            text = (Path(clone) / file).read_text("utf-8")
            assert all(part in text for part in function.split("::")), known.source


def test_no_input_avoids_a_severe_difference():
    assert {known.affects for known in DECLARED if known.severe} == {Affects.EVERY_INPUT}
