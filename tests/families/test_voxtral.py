from dataclasses import replace

import numpy as np
import pytest

import vlmconv
from testkit.families.voxtral import CASES, NARROW, TABLE, VOXTRAL
from testkit.harness import FamilyChecks, Refused, audio, without
from vlmconv.runtime.libmtmd import Mtmd

UNTOKENIZED = VOXTRAL.laid_out(files={name: VOXTRAL.files[name] for name in VOXTRAL.files if name != "tekken.json"})


class TestVoxtral(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"projector_hidden_act": "silu"}),
        Refused(CASES[0], {"audio_config.intermediate_size": 650}, "whole number of frames"),
        Refused(VOXTRAL, message="--accept averaged-frames", options={"runtime": "plain"}),
        Refused(NARROW, message="makes 188 tokens per chunk, but it expects 187", options={"runtime": "plain"}),
    ]

    def test_every_embedding_of_the_unaltered_model_is_compared(self, benches):
        bench = benches(CASES[0])
        (check,) = bench.checks(bench.file("f16"), [audio(33.3)], defaults=False)
        assert check.reference == "transformers' VoxtralModel"
        delivery = check.delivery
        assert (delivery.tokens, delivery.model_tokens, delivery.compared_tokens) == (754, 750, 750)


@pytest.mark.parametrize(("model", "ids"), [(VOXTRAL, [7, 41]), (UNTOKENIZED, [25, 1010])], ids=["found", "defaults"])
def test_text_embeddings_frame_each_chunk(model, ids, tmp_path):
    result = vlmconv.convert(model(tmp_path), tmp_path / "out.gguf", outtype="q8_0")
    assert any("took ids 25 and 1010" in note for note in result.plan.notes) == (model is UNTOKENIZED)
    with Mtmd(result.path) as runtime:
        chunks = runtime.encode(audio(33.3)).rows.reshape(2, 377, -1)
    for chunk in chunks:
        np.testing.assert_array_equal(chunk[[0, -1]], model.tensors()[TABLE][ids].float().numpy())


@pytest.mark.parametrize(
    "layout", [without("embed_tokens"), lambda tensors: {**tensors, TABLE: tensors[TABLE][:41]}], ids=["none", "short"]
)
def test_without_text_embeddings_the_averaging_must_be_accepted(layout, tmp_path):
    source = VOXTRAL.laid_out(layout)(tmp_path)
    with pytest.raises(vlmconv.PlanError, match=r"187 tokens.*--base.*--accept averaged-frames"):
        vlmconv.plan(source)
    assert vlmconv.plan(source, accept="averaged-frames").projectors == {"audio": "voxtral"}


def test_the_base_supplies_the_text_embeddings(tmp_path):
    for name in ("tower", "base"):
        (tmp_path / name).mkdir()
    tower, base = UNTOKENIZED.laid_out(without("embed_tokens"))(tmp_path / "tower"), VOXTRAL(tmp_path / "base")
    filled, whole = vlmconv.convert(tower, tmp_path / "a.gguf", base=base), vlmconv.convert(base, tmp_path / "b.gguf")
    assert filled.path.read_bytes() == whole.path.read_bytes()


@pytest.mark.parametrize("runtime", ["current", "plain"])
def test_a_projector_bias_is_refused(runtime, tmp_path):
    biased = replace(VOXTRAL, extra={**VOXTRAL.extra, "multi_modal_projector.linear_2.bias": (128,)})
    with pytest.raises(vlmconv.PlanError, match=r"linear_2\.bias"):
        vlmconv.plan(biased(tmp_path), runtime=runtime)
