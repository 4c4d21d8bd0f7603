import vlmconv
from testkit.dynamic import PIXELS, named, with_tower
from testkit.harness import Case, Tiny, image, prefixed

GLM = Tiny({
    "config.json": {
        "architectures": ["Glm4vForConditionalGeneration"],
        "model_type": "glm4v",
        "text_config": {"hidden_size": 160},
        "vision_config": {
            "hidden_size": 64, "intermediate_size": 96, "out_hidden_size": 160, "depth": 3, "num_heads": 4,
            "image_size": 112, "patch_size": 14, "rms_norm_eps": 1e-2, "hidden_act": "silu", "attention_bias": False,
        },
    },
    "preprocessor_config.json": PIXELS | {"size": {"shortest_edge": 6000, "longest_edge": 160_000}},
    "video_preprocessor_config.json": {"size": {"shortest_edge": 20_000, "longest_edge": 150_000}},
}).laid_out(prefixed("model."))  # fmt: skip
OCR = named(with_tower(GLM, attention_bias=True), "GlmOcrForConditionalGeneration", "glm_ocr")
NEXT = with_tower(
    named(OCR, "Glm5NextForConditionalGeneration", "glm5_next"), swiglu_limit=0.8, projection_intermediate_size=224
).but({"size": {"longest_edge": 1}, "min_image_tokens": 6, "max_image_tokens": 70}, "preprocessor_config.json")

#: The table's own size, one that shrinks it and one that stretches it; and one that is resized without a margin.
INPUTS = [image(112, 112), image(84, 252), image(145, 145)]
SWAP = ("v.blk.0.ffn_up.weight", "v.blk.0.ffn_gate.weight")

DENSE = Case("glm-4v", GLM, inputs=INPUTS, swap=SWAP,
             shows={"video frames": lambda bench: vlmconv.tokens(bench.file(), video="84x84:4").inputs[0].differs},
             differs=[("letterboxing", image(125, 200)), ("token limits", image(56, 56))])  # fmt: skip
READER = Case("glm-ocr", OCR, inputs=INPUTS, swap=("v.blk.0.attn_q_norm.weight", "v.blk.1.attn_q_norm.weight"))
CASES = [
    DENSE,
    Case(
        "moe",
        named(with_tower(GLM, attention_bias=True), "Glm4vMoeForConditionalGeneration", "glm4v_moe"),
        variant=True,
    ),
    Case("glm-4.6v", named(GLM, "Glm46VForConditionalGeneration", "glm46v"), variant=True),
    READER,
    Case(
        "glm-5-next",
        NEXT,
        inputs=[image(125, 200), image(333, 500), image(41, 30), image(300, 10)],
    ),
]
