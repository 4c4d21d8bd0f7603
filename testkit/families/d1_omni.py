from testkit.conformers import CONFORMER, CONFORMER_TENSORS
from testkit.harness import Tiny, UpstreamCase, audio, image, renamed
from testkit.harness.listings import linear, norm, repeated, under

TOWER = under(
    "vision.tower.vision_model",
    linear("embeddings.patch_embedding", 64, 3 * 16 * 16),
    {"embeddings.position_embedding.weight": (256, 64)},
    repeated(
        "encoder.layers",
        2,
        *(linear(f"self_attn.{name}_proj", 64, 64) for name in ("q", "k", "v", "out")),
        norm("layer_norm1", 64) | norm("layer_norm2", 64) | linear("mlp.fc1", 96, 64) | linear("mlp.fc2", 64, 96),
    ),
    norm("post_layernorm", 64),
)
D1 = Tiny(
    {
        "config.json": {
            "architectures": ["D1OmniModel"],
            "model_type": "d1_omni",
            "text_config": {
                "hidden_size": 160, "num_hidden_layers": 1, "intermediate_size": 96, "block_ffn_dim_multiplier": 1.0,
                "block_multiple_of": 32,
            },
            "head_layers": 1,
            "vision_config": {
                "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
                "num_patches": 256, "patch_size": 16, "layer_norm_eps": 1e-2, "hidden_act": "gelu_pytorch_tanh",
            },
            "audio_config": CONFORMER,
        },
    },
    extra=TOWER
    | under("vision.projector", linear("linear_1", 128, 256), linear("linear_2", 160, 128))
    | under("audio.encoder", CONFORMER_TENSORS)
    | under("audio.adapter", norm("norm", 512), linear("linear_1", 192, 512), linear("linear_2", 160, 192))
    | under("audio.residual", norm("ln", 160), linear("down", 32, 160), linear("up", 160, 32))
    | {"encoder.embed_tokens.weight": (8, 160), "head.scorer.weight": (1, 160)},
)  # fmt: skip

CASES = [
    UpstreamCase(
        "d1-omni",
        D1,
        compared=[image(300, 200), audio(1.3)],
        layouts={"transformers 5": D1.laid_out(renamed({r"vision_model\.": ""}))},
        sides=(20, 1500),
        seconds=(0.1, 70),
    )
]
