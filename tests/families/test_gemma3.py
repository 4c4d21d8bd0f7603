import pytest

from testkit.families.gemma3 import CASES, GEMMA3, PALIGEMMA
from testkit.harness import Case, FamilyChecks, Published, Refused, Tiny, without
from vlmconv.mmproj.reader import read_mmproj

#: The widest text model and small weights: after scaling, most of them lie near the least normal number of F16.
FAINT = Tiny(
    PALIGEMMA.but({"projection_dim": 4608, "text_config.hidden_size": 4608}).files,
    values={r"\.linear\.": lambda values: 0.04 * values},
)
NAMED = {case.name: case for case in CASES}


class TestGemma3(FamilyChecks):
    cases = CASES
    published = [
        Published("gemma-3-4b-it"),
        Published("medgemma-27b-it"),
        Published("paligemma-3b-pt-224", borrow="colpali-v1.2-hf"),
        Published("colpali-v1.2-hf"),
    ]
    refusals = [
        Refused(GEMMA3.but({"mm_tokens_per_image": 64}), message="only 36 patches"),
        Refused(GEMMA3.but({"vision_config.image_size": 56}), message="cannot be pooled"),
        Refused(GEMMA3.laid_out(without("soft_emb_norm")), message="mm_soft_emb_norm.weight is missing"),
        Refused(PALIGEMMA.but({"text_config.model_type": "gemma3_text"}), message="gemma and gemma2"),
        Refused(PALIGEMMA.but({"projection_dim": 128}), message="the settings imply"),
        Refused(PALIGEMMA.laid_out(without("post_layernorm")), message="post_layernorm.weight is missing"),
    ]

    @pytest.mark.parametrize(
        ("name", "precise"),
        [("gemma-3", ["mm.input_projection.weight"]), ("paligemma", ["mm.0.weight", "mm.1.weight"])],
    )
    @pytest.mark.parametrize("outtype", ["bf16", "q8_0"])
    def test_the_projector_stays_in_f16(self, benches, name, precise, outtype):
        tensors = read_mmproj(benches(NAMED[name]).file(outtype)).tensors
        assert {tensors[name].type.name for name in precise} == {"f16"}
        assert tensors["v.blk.0.attn_q.weight"].type.name == outtype

    def test_small_projector_weights_survive_f16(self, benches):
        bench = benches(Case("faint", FAINT))
        (check,) = bench.checks(bench.file("f16"))
        assert check.passed
