import vlmconv
from testkit.dynamic import PIXELS
from testkit.harness import Tiny, UpstreamCase, image
from testkit.harness.listings import linear, norm, repeated, under
from vlmconv.families.youtu import MOST_TOKENS

YOUTU = Tiny(
    {
        "config.json": {
            "architectures": ["YoutuVLForConditionalGeneration"], "model_type": "youtu_vl", "hidden_size": 160,
            "vision_config": {
                "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4,
                "patch_size": 16, "layer_norm_eps": 1e-2, "hidden_act": "gelu_pytorch_tanh", "window_size": 96,
                "fullatt_block_indexes": [1],
            },
        },
        "preprocessor_config.json": PIXELS | {"resample": 2},
    },
    extra=under(
        "siglip2.vision_model",
        linear("embeddings.patch_embedding", 64, 3 * 16 * 16),
        repeated(
            "encoder.layers",
            3,
            *(linear(f"self_attn.{name}_proj", 64, 64) for name in ("q", "k", "v", "out")),
            norm("layer_norm1", 64) | norm("layer_norm2", 64) | linear("mlp.fc1", 96, 64) | linear("mlp.fc2", 64, 96),
        ),
        norm("post_layernorm", 64),
    )
    | under("merger", norm("ln_q", 64, bias=False), linear("mlp.0", 256, 256), linear("mlp.2", 160, 256))
    | {"model.embed_tokens.weight": (8, 160)},
)  # fmt: skip


def costs_too_much(bench):
    return vlmconv.tokens(bench.file(), image="4032x3024").inputs[0].tokens > MOST_TOKENS


CASES = [
    UpstreamCase("youtu-vl", YOUTU, compared=[image(300, 200), image(41, 30)], shows={"token limits": costs_too_much})
]
