import numpy as np

from testkit.dynamic import PIXELS, named
from testkit.harness import Case, Tiny, audio, image, prefixed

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
