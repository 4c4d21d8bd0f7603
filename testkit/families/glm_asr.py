import re
from dataclasses import replace

import torch

from testkit.harness import Case, Tiny, audio, renamed
from testkit.sounds import EXTRACTOR, fading, text_config

WIDTH, HEADS = 64, 2
TABLE = "language_model.model.embed_tokens.weight"
GLM = Tiny({
    "config.json": {
        "architectures": ["GlmAsrForConditionalGeneration"], "model_type": "glmasr", "projector_hidden_act": "gelu",
        "audio_config": {
            "model_type": "glmasr_encoder", "hidden_size": WIDTH, "intermediate_size": 4 * WIDTH,
            "num_hidden_layers": 1, "num_attention_heads": HEADS, "num_mel_bins": 40,
        },
        "text_config": text_config("llama", 96),
    },
    "preprocessor_config.json": EXTRACTOR,
    "added_tokens.json": {"<|begin_of_audio|>": 7, "<|end_of_audio|>": 12},
}, extra={TABLE: (20, 96)})  # fmt: skip


def as_neighbours(tensors):
    """Z.ai's code rotates outputs 2i and 2i + 1 of a head where transformers rotates i and i + a quarter of it."""
    head = WIDTH // HEADS
    within = [*(i // 2 + i % 2 * head // 4 for i in range(head // 2)), *range(head // 2, head)]
    order = torch.tensor([start + i for start in range(0, WIDTH, head) for i in within])
    return {name: tensor[order] if re.search("[qk]_proj", name) else tensor for name, tensor in tensors.items()}


FIRST = replace(GLM, extra={
    "audio_tower.embed_positions.weight": (1500, WIDTH), "audio_encoder.audio_bos_eos_token.weight": (2, 96),
    "audio_encoder.proj.weight": (96, WIDTH),
}).laid_out(
    as_neighbours,
    renamed({
        r"audio_tower\.norm": "audio_encoder.layer_norm", "audio_tower": "audio_encoder.whisper",
        "multi_modal_projector.linear_1": "audio_encoder.adapting.0",
        "multi_modal_projector.linear_2": "audio_encoder.adapting.2",
        "input_layernorm": "self_attn_layer_norm", "post_attention_layernorm": "final_layer_norm",
        "o_proj": "out_proj", r"mlp\.": "",
    }),
    files={
        "config.json": {
            "architectures": ["GlmasrModel"], "model_type": "glmasr", "merge_factor": 4, "use_rope": True,
            "whisper_config": {
                "d_model": WIDTH, "encoder_ffn_dim": 4 * WIDTH, "encoder_layers": 1, "encoder_attention_heads": HEADS,
                "num_mel_bins": 40,
            },
            "lm_config": {"hidden_size": 96},
        },
        "preprocessor_config.json": EXTRACTOR,
    },
)  # fmt: skip

#: Only the first block is fused, so this one has two. Sharper attention lets the positions in both count.
OTHER_ROPE = replace(GLM, values={"[qk]_proj": lambda values: 2.5 * values}).but({
    "audio_config.num_hidden_layers": 2,
    "audio_config.rope_parameters": {"rope_type": "default", "rope_theta": 700, "partial_rotary_factor": 0.75},
})  # fmt: skip

CASES = [
    Case(
        "glm-asr",
        OTHER_ROPE,
        differs=[("marker rows", audio(2.7)), ("silence padding", audio(2.7)), ("chunk borders", fading())],
        seconds=(1, 40),
    ),
    Case("first", FIRST, variant=True),
    Case(
        "plain",
        GLM,
        differs=[("no rotary positions", audio(30))],
        options={"runtime": "plain", "accept": "no-rotary-positions"},
        variant=True,
    ),
]
