"""A PEFT LoRA on the trained SmolVLM's tower and text model, exported by both routes."""

import PIL.Image
import pytest
import skimage.data

import vlmconv
from testkit.support import located
from tests.exporting.sailor import QUESTION, adapter, exported  # noqa: F401
from tests.sources.conftest import bitsandbytes  # noqa: F401
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.pipeline.opening import open_source
from vlmconv.verification.generation.answers import LIMIT, Answers
from vlmconv.verification.generation.question import checked_question
from vlmconv.verification.references import find_references

pytestmark = pytest.mark.hub
#: A strip then makes three tiles. At 512 there would be two, but the model would make one.
SETTINGS = {"size.longest_edge": 1024}


@pytest.fixture(scope="module", autouse=True)
def both_routes():
    """This file takes minutes, so it runs only where it can run whole."""
    located("VLMCONV_LLAMA_CPP_CLONE", "a clone of llama.cpp")


@pytest.fixture(scope="module")
def ask(adapter, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("asked")
    PIL.Image.fromarray(skimage.data.coffee()).resize((1024, 512)).save(folder / "coffee.png")
    file = read_mmproj(vlmconv.convert(adapter, folder, outtype="f16", set=SETTINGS).path)
    references = find_references(open_source(adapter, {"set": SETTINGS}))

    def ask(text_model, text_lora):
        with Answers(file, references, checked_question(text_model, text_lora, QUESTION, video=False)) as answers:
            check = answers.ask("vision", folder / "coffee.png")
        print(check)
        return check

    return ask


def test_the_export_passes_and_its_base_fails(ask, exported):  # noqa: F811
    check = ask(exported.text_model, exported.text_lora)
    assert check.passed and check.answer == check.reference_answer and check.answer.strip().startswith("Ahoy")
    if exported.text_lora:
        check = ask(exported.text_model, None)
        assert not check.passed and check.mean_kl > 10 * LIMIT
        assert [cause.where for cause in check.causes] == ["weights"]
