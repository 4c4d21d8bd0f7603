import importlib
import sys
from functools import cache

import pytest
import transformers

from tests.verification.generation.pairs import PAIRS


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """Gives each of `PAIRS` by its name, written once."""
    return cache(lambda name: PAIRS[name].write(tmp_path_factory.mktemp("pair")))


@pytest.fixture(autouse=True)
def pixtral_without_torchvision(monkeypatch):
    """Its processor asks for torchvision, but only takes a function on sizes that its Pillow twin has too."""
    package = "transformers.models.pixtral"
    twin = importlib.import_module(f"{package}.image_processing_pil_pixtral")
    monkeypatch.setitem(sys.modules, f"{package}.image_processing_pixtral", twin)
    processor = importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
    monkeypatch.setitem(transformers.PROCESSOR_MAPPING._extra_content, transformers.Mistral3Config, processor)
