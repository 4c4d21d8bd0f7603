from testkit.dynamic import PIXELS, with_tower
from testkit.harness import Case, Tiny, image, renamed

DOTS = Tiny({
    "config.json": {
        "architectures": ["DotsOCRForCausalLM"], "model_type": "dots_ocr", "hidden_size": 160,
        "vision_config": {
            "embed_dim": 64, "hidden_size": 160, "intermediate_size": 96, "num_hidden_layers": 3,
            "num_attention_heads": 4, "patch_size": 14, "spatial_merge_size": 2, "temporal_patch_size": 1,
            "rms_norm_eps": 1e-2, "use_bias": False, "post_norm": True,
        },
    },
    "preprocessor_config.json": PIXELS | {"min_pixels": 5000, "max_pixels": 60_000, "temporal_patch_size": 1},
}).laid_out(renamed({
    r"^visual\.norm": "visual.post_trunk_norm", "^visual": "vision_tower", "patch_embed": "patch_embed.patchifier",
    "gate_proj": "fc1", "down_proj": "fc2", "up_proj": "fc3",
}))  # fmt: skip

CASES = [
    Case("dots-ocr", DOTS, inputs=[image(333, 500), image(41, 30), image(70, 154)]),
    Case("dots-ocr-biases", with_tower(DOTS, use_bias=True), inputs=[image(75, 125)], variant=True),
]
