from testkit.dynamic import PIXELS
from testkit.harness import Case, Tiny, image, prefixed, renamed

LIMITS = {"min_pixels": 5000, "max_pixels": 60_000}
PADDLE = Tiny(
    {
        "config.json": {
            "architectures": ["PaddleOCRVLForConditionalGeneration"],
            "model_type": "paddleocr_vl",
            "hidden_size": 160, "num_hidden_layers": 1,
            "vision_config": {
                "architectures": ["PaddleOCRVisionModel"], "model_type": "paddleocr_vl",
                "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4,
                "image_size": 104, "patch_size": 14, "layer_norm_eps": 1e-2, "temporal_patch_size": 2,
            },
        },
        "preprocessor_config.json": PIXELS | LIMITS | {"size": LIMITS},
    },
    extra={
        "visual.vision_model.embeddings.packing_position_embedding.weight": (40, 64),
        "visual.vision_model.head.probe": (1, 1, 64),
    },
)  # fmt: skip

CASES = [
    Case(
        "paddleocr-vl",
        PADDLE.laid_out(renamed({"^projector": "mlp_AR"})),
        remains={"position smoothing": None},
        inputs=[image(112, 252), image(145, 145)],
        layouts={"transformers": PADDLE.laid_out(prefixed("model."))},
        differs=[("letterboxing", image(125, 200)), ("position smoothing", image(56, 252))],
    )
]
