import numpy as np

import vlmconv
from tests.families.dynamic import PIXELS, named
from tests.families.harness import Case, FamilyChecks, Refused, Tiny, audio, image, prefixed
from tests.families.processor_rules import functions_of
from vlmconv.families.muse.convert import AUDIO_DEFAULTS, TOWER_DEFAULTS

#: The first of the two blocks has windows of 8x8 patches.
GLIMMER = Tiny({
    "config.json": {
        "architectures": ["MuseGlimmerForConditionalGeneration"], "model_type": "muse_glimmer",
        "text_config": {"hidden_size": 160, "num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 1},
        "out_hidden_size": 256, "projector_hidden_size": 128,
        "vision_config": {
            "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
            "patch_size": 14, "pos_emb_height": 8, "pos_emb_width": 8,
        },
    },
    "preprocessor_config.json": PIXELS | {"resample": 1},
}).laid_out(prefixed("model."))  # fmt: skip
SPARK = named(GLIMMER, "MuseSparkForConditionalGeneration", "muse_spark").but({
    "audio_config": {
        "patch_sizes": [16, 6, 5], "hidden_sizes": [32, 64, 96], "depths": [1, 2, 1], "num_hidden_layers": 3,
        "mlp_ratio": 2.0, "conv_kernel_size": 5, "rms_norm_eps": 1e-2, "out_hidden_size": 160,
    },
})  # fmt: skip
#: With the table's border at zero, the two ways to stretch it agree, so that images of several windows can be compared.
BORDER = np.pad(np.ones((6, 6)), 1).reshape(64, 1)
WINDOWED = Tiny(
    GLIMMER.but({"vision_config.num_hidden_layers": 6}).files,
    values={"position_embedding": lambda table: table * BORDER},
)

CASES = [
    Case(
        "glimmer",
        GLIMMER,
        inputs=[image(112, 112), image(50, 107)],
        differs=[("position border", image(224, 168)), ("equal grids", image(40, 40))],
        remains={"position border": 0.3},
    ),
    Case("spark", SPARK, inputs=[audio(0.33, 24_000)], seconds=(0.1, 3), remains={"position border": 0.3}),
    Case("windows", WINDOWED, inputs=[image(280, 168), image(140, 336)], variant=True),
    Case("token-limit", GLIMMER.but({"max_image_tokens": 12}, "preprocessor_config.json"),
         differs=[("token limit", image(112, 112))], variant=True),
]  # fmt: skip


class TestMuse(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"vision_config.layer_types": ["full_attention"] * 2}),
        Refused(CASES[0], {"vision_config.layer_norm_eps": 1e-6}),
        Refused(CASES[0], {"projector_hidden_act": "silu"}),
        Refused(CASES[1], {"audio_config.depths": [1, -2, 1]}),
        Refused(CASES[1], {"audio_config.patch_sizes": [16, 6]}, "for each stage"),
    ]
    defaults = [
        ("MuseGlimmerVisionConfig", TOWER_DEFAULTS),
        ("MuseSparkVisionConfig", TOWER_DEFAULTS),
        ("MuseSparkAudioConfig", AUDIO_DEFAULTS),
    ]

    def test_sizes_follow_transformers_rule(self, benches):
        bench = benches(CASES[0])
        rule = functions_of("muse_glimmer").smart_resize
        sizes = np.exp(np.random.default_rng(0).uniform(1, 9, (100, 2))).astype(int).tolist()
        sizes += [[side, side] for side, _ in sizes]
        for (width, height), cost in zip(sizes, vlmconv.tokens(bench.file("f16"), image=sizes).inputs, strict=True):
            down, across = rule(height, width, 28, 4096)
            assert bench.references["vision"].canvas(width, height) == (across, down)
            assert cost.training_tokens == down * across // 28**2
