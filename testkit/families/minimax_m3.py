from testkit.dynamic import PIXELS
from testkit.harness import Case, Tiny, as_saved, image

#: As in the published model, a head has two values that no axis rotates.
M3 = Tiny({
    "config.json": {
        "architectures": ["MiniMaxM3SparseForConditionalGeneration"], "model_type": "minimax_m3_vl",
        "text_config": {"hidden_size": 160}, "projector_hidden_size": 128,
        "vision_config": {
            "model_type": "clip_vision_model", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
            "num_attention_heads": 2, "patch_size": 14, "layer_norm_eps": 1e-2, "rope_theta": 10000.0,
        },
    },
    "preprocessor_config.json": PIXELS | {"size": [672, 672]},
})  # fmt: skip
LIMITED = M3.but({"size": {"shortest_edge": 7000, "longest_edge": 50_000}}, "preprocessor_config.json")

CASES = [
    Case(
        "minimax-m3",
        M3.laid_out(as_saved),
        inputs=[image(125, 200), image(900, 610)],
        differs=[("token limits", image(56, 56)), ("size rounding", image(126, 140)), ("thin image", image(12, 400))],
        layouts={"memory": M3},
    ),
    Case("limits", LIMITED, variant=True),
]
