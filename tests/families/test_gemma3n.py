import vlmconv
from tests.families.harness import Case, FamilyChecks, Refused, Tiny, image, prefixed, without
from tests.families.harness.recorded import SAME, assert_as_recorded
from vlmconv.runtime.libmtmd import Mtmd

#: timm fixes the number of blocks, the heads and the output's width, and llama.cpp wants a text model as wide.
#: With a norm over as few as 8 channels, the runtime's F16 table for GELU alone would cost 8e-3.
GEMMA = Tiny(
    {
        "config.json": {
            "architectures": ["Gemma3nForConditionalGeneration"], "model_type": "gemma3n",
            "text_config": {"hidden_size": 2048},
            "vision_config": {"model_args": {"channel_multiplier": 0.1}},
        },
        "preprocessor_config.json": {"size": {"height": 256, "width": 256}, "do_normalize": False, "resample": 2},
    },
    extra={"audio_tower.conformer.0.norm.weight": (8,), "embed_vision.embedding.weight": (4, 2048)},
    values={"layer_scale": lambda scale: scale * 0.2},
).laid_out(prefixed("model."))  # fmt: skip


def takes_no_sound(bench):
    return list(vlmconv.plan(bench.source).projectors) == ["vision"]


CASES = [
    Case(
        "gemma-3n",
        GEMMA,
        costly=True,
        differs=[("letterboxing", image(256, 128))],
        shows={"no sound": takes_no_sound},
        swap=("v.blk.2.9.attn.key.proj.weight", "v.blk.2.9.attn.value.proj.weight"),
    ),
]
#: As at the published size, the fused planes are pooled.
POOLED = Case("gemma-3n", GEMMA.but({"size": {"height": 512, "width": 512}}, "preprocessor_config.json"))


class TestGemma3n(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"size": {"height": 384, "width": 384}}),
        Refused(CASES[0], {"vision_config.model_args": {"pad_type": ""}}),
        Refused(GEMMA.laid_out(without(r"blocks\.3\.38\.")), message=r"blocks\.3\.38\.\S+ is missing"),
    ]

    def test_the_reference_and_the_file_give_timms_rows(self, benches):
        bench, media = benches(POOLED), image(400, 400)
        reference = bench.references["vision"]
        assert_as_recorded(reference.embed(reference.preprocess(media)), POOLED, media, SAME)
        with Mtmd(bench.file("f16")) as runtime:
            assert_as_recorded(runtime.encode(media).rows, POOLED, media)
