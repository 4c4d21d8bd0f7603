"""Exports of whole generated models, held against the runtime."""

import re
from contextlib import closing

import pytest

import vlmconv
from testkit.harness import image
from testkit.support import edited
from tests.exporting.fine_tune import assert_sums_are_right
from tests.verification.generation.pairs import PAIRS
from vlmconv.mmproj.metadata import f32, u32
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.runtime.runner import open_runner


def export(name, folder, text_keys=(), **options):
    pair = PAIRS[name].write(folder)
    text = edited(pair.text_model, folder / "given.gguf", dict(text_keys))
    result = vlmconv.export(pair.source, folder / "out", text_model=text, outtype="f32", **options)
    return result, (result.folder / "Modelfile").read_text() if result.written else None


def parameter(modelfile, name):
    return int(re.search(rf"^PARAMETER {name} (\d+)$", modelfile, re.MULTILINE)[1])


def test_ollama_gets_an_mmproj_that_loads_under_its_forced_minimum(tmp_path):
    result, modelfile = export("positions of several axes", tmp_path)
    own, theirs = (
        read_mmproj(result.mmprojs[0].path),
        read_mmproj(result.folder / re.findall("FROM (.*)", modelfile)[1]),
    )
    assert "\nREQUIRES 0.30.0\n" in modelfile and f" {own.path} " in result.commands[1]
    assert all((tensor.numpy() == theirs.tensors[name].numpy()).all() for name, tensor in own.tensors.items())
    assert_sums_are_right(result.folder)
    with closing(open_runner(theirs, image_tokens=(1024, None))) as runner:
        assert 1024 in runner.layout(image(64, 64))
    with pytest.raises(vlmconv.RunError), closing(open_runner(own, image_tokens=(1024, None))) as runner:
        runner.layout(image(64, 64))


@pytest.mark.parametrize(("trained", "most", "context"), [(262_144, 9000, 13_312), (4096, 3584, 4096)])
def test_the_context_holds_the_largest_image_and_an_answer(tmp_path, trained, most, context):
    step = 2 * PAIRS["positions of several axes"].encoder.files["config.json"]["vision_config"]["patch_size"]
    keys, limit = {"qwen3vl.context_length": u32(trained)}, {"max_pixels": 9000 * step**2}
    result, modelfile = export("positions of several axes", tmp_path, keys, set=limit)
    assert parameter(modelfile, "num_ctx") == context and len(list(result.folder.glob("mmproj*"))) == 1
    assert f" -c {context} " in result.commands[1] and f" --image-max-tokens {most} " in result.commands[1]


def test_the_batch_holds_an_image_that_is_read_at_once(tmp_path):
    keys, budget = {"gemma4.context_length": u32(131_072)}, {"max_soft_tokens": 1120}
    result, modelfile = export("rows that see each other in some blocks", tmp_path, keys, set=budget)
    assert " -ub 1120 " in result.commands[1] and parameter(modelfile, "num_batch") == 1120


@pytest.mark.parametrize("is_right", [True, False])
def test_verify_checks_the_pair(tmp_path, monkeypatch, is_right):
    monkeypatch.setattr("vlmconv.api.verify._QUESTION", "What is it")  # The vocabulary has only letters.
    keys = {} if is_right else {"qwen3vl.rope.freq_base": f32(3)}
    result, _ = export("positions of several axes", tmp_path, keys, verify=True)
    (verdict,) = result.mmprojs[0].verification
    assert verdict.answers and verdict.passed == result.written == result.folder.exists() == is_right
