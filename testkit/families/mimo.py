from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save

import vlmconv
from testkit.dynamic import PIXELS
from testkit.harness import Tiny, UpstreamCase, audio, image
from testkit.harness.checkpoints import seeded
from testkit.harness.listings import linear, norm, repeated, under
from testkit.harness.recorded import assert_as_recorded
from testkit.harness.upstream import rows_of
from vlmconv.runtime.libmtmd import Mtmd


def gated(bias):
    sizes = {"gate_proj": (96, 64), "up_proj": (96, 64), "down_proj": (64, 96)}
    return under("mlp", *(linear(name, *size, bias=bias) for name, size in sizes.items()))


TOWER = under(
    "visual",
    linear("patch_embed.proj", 64, 3, 2, 8, 8, bias=False),
    repeated("blocks", 3, norm("norm1", 64, False), norm("norm2", 64, False), gated(True)),
    repeated("blocks", 3, linear("attn.qkv", (4 + 2 * 2) * 24, 64), linear("attn.proj", 64, 4 * 24)),
    {"blocks.1.attn.sinks": (4,), "blocks.2.attn.sinks": (4,)},
    under(
        "merger", norm("ln_q", 64, False), linear("mlp.0", 256, 256, bias=False), linear("mlp.2", 160, 256, bias=False)
    ),
)
EMBEDDING = repeated("speech_embeddings", 2, {"weight": (16, 64)}) | under(
    "audio_encoder",
    repeated(
        "input_local_transformer.layers",
        2,
        *(linear(f"self_attn.{name}_proj", 64, 64, bias=name != "o") for name in "qkvo"),
        norm("input_layernorm", 64, False) | norm("post_attention_layernorm", 64, False) | gated(False),
    ),
    norm("input_local_transformer.norm", 64, False),
    linear("projection.mlp.0", 128, 3 * 64, bias=False) | linear("projection.mlp.2", 160, 128, bias=False),
)
TOKENIZER = {"decoder.layer_norm.weight": (64,)} | under(
    "encoder",
    linear("conv1", 64, 32, 3) | linear("conv2", 64, 64, 3),
    repeated(
        "layers",
        4,
        *(linear(f"self_attn.{name}_proj", 64, 64, bias=name != "k") for name in ("q", "k", "v", "out")),
        norm("self_attn_layer_norm", 64) | norm("final_layer_norm", 64) | linear("fc1", 96, 64) | linear("fc2", 64, 96),
    ),
    norm("layer_norm", 64) | linear("down_sample_layer.0", 64, 64, 2, bias=False) | norm("down_sample_norm", 64),
    under(
        "quantizer.vq.layers", {"0._codebook.embed": (12, 64), "1._codebook.embed": (8, 64), "0._codebook.inited": (1,)}
    ),
)

MIMO = Tiny(
    {
        "config.json": {
            "architectures": ["MiMoV2ForCausalLM"],
            "model_type": "mimo_v2",
            "hidden_size": 160,
            "vision_config": {
                "hidden_size": 64, "intermediate_size": 96, "out_hidden_size": 160, "depth": 3, "num_heads": 4,
                "num_key_value_heads": 2, "qk_channels": 24, "patch_size": 8, "spatial_merge_size": 2,
                "hidden_act": "silu", "use_sink": True, "fullatt_block_indexes": [0],
                "vit_window_attn_types": [-1, 1, 0], "visual_token_window_size": 5,
            },
            "audio_config": {
                "audio_channels": 2, "group_size": 3, "input_local_layers": 2, "input_local_attn_heads": 4,
                "out_hidden_size": 160, "rope_theta": 640_000,
            },
        },
        "preprocessor_config.json": PIXELS | {"min_pixels": 1024, "max_pixels": 40_000},
        "audio_tokenizer/config.json": {
            "d_model": 64, "encoder_attention_heads": 4, "encoder_layers": 4, "encoder_ffn_dim": 96, "n_mels": 32,
            "hybrid_attention": True, "swa_per_block": 2, "encoder_attn_window_size": [6, 0],
        },
        "audio_tokenizer/model.safetensors": save(
            {name: seeded(name, shape).astype(np.float32) for name, shape in TOKENIZER.items()}
        ),
    },
    extra=TOWER | EMBEDDING,
)  # fmt: skip


#: Whole groups of codes.
SOUND = audio(1.3, 24_000)


def skips_early(bench):
    """The file gives vLLM's embeddings only once that code's skip connection is moved."""
    actual = rows_of(bench.file(), [SOUND])[str(SOUND)]
    assert_as_recorded(actual, replace(bench.case, name="mimo-v2-early-skip"), SOUND)
    with pytest.raises(AssertionError):
        assert_as_recorded(actual, bench.case, SOUND, limit=0.5)
    return True


def hears_past_a_minute(bench):
    """Each run of tokens in a layout is encoded at once. The model's segments have 500."""
    with Mtmd(bench.file()) as runtime:
        return [part for part in runtime.layout(audio(61.3, 24_000)) if isinstance(part, int)] == [511]


def loses_a_token(bench):
    (cost,) = vlmconv.tokens(bench.file(), audio=0.125).inputs
    return (cost.tokens, cost.training_tokens) == (1, 2)


CASES = [
    UpstreamCase(
        "mimo-v2",
        MIMO,
        compared=[image(112, 80), SOUND],
        shows={"early skip": skips_early, "end of a sound": loses_a_token, "long sound": hears_past_a_minute},
        options={"accept": "early-skip"},
        seconds=(0.05, 20),
    )
]
