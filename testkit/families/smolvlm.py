import torch

from testkit.harness import Case, Tiny, image, prefixed

SMOLVLM = Tiny({
    "config.json": {
        "architectures": ["SmolVLMForConditionalGeneration"],
        "model_type": "smolvlm",
        "scale_factor": 2,
        "text_config": {"model_type": "llama", "hidden_size": 160, "num_attention_heads": 2, "num_hidden_layers": 1},
        "vision_config": {
            "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4,
            "image_size": 48, "patch_size": 8, "layer_norm_eps": 1e-2, "hidden_act": "gelu_pytorch_tanh",
        },
    },
    "preprocessor_config.json": {
        "image_mean": [0.4, 0.5, 0.6], "image_std": [0.21, 0.26, 0.31], "resample": 1,
        "size": {"longest_edge": 144}, "max_image_size": {"longest_edge": 48},
    },
})  # fmt: skip

IDEFICS3 = {"architectures": ["Idefics3ForConditionalGeneration"], "model_type": "idefics3", "scale_factor": 3}
ACCEPTED = {"accept": "tile-choice"}

CASES = [
    Case(
        "smolvlm",
        SMOLVLM.laid_out(prefixed("model.")),
        inputs=[image(75, 125), image(333, 41)],
        layouts={"bare, in float32": SMOLVLM.laid_out(dtype=torch.float32)},
    ),
    Case("idefics3", SMOLVLM.but(IDEFICS3), remains={}, inputs=[image(61, 50)], variant=True),
    Case("ffn-as-wide-as-the-tower", SMOLVLM.but({"vision_config.intermediate_size": 64}), variant=True),
    Case("no-splitting", SMOLVLM.but({"do_image_splitting": False}, "preprocessor_config.json"), options=ACCEPTED,
         differs=[("tile choice", image(144, 48)), ("tile choice", image(70, 50))], variant=True),
    Case("edge-of-one-tile", SMOLVLM.but({"size.longest_edge": 48}, "preprocessor_config.json"), options=ACCEPTED,
         differs=[("tile choice", image(70, 50))], variant=True),
]  # fmt: skip
