import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import vlmconv
from tests.families.harness import Case, FamilyChecks, Refused, Tiny, audio, renamed, without
from tests.families.released import assert_read_alike, released_file
from tests.families.sounds import EXTRACTOR, error_with_flash_attention, fading, text_config
from vlmconv.runtime.libmtmd import Mtmd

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


class TestGlmAsr(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"audio_config.hidden_act": "silu"}),
        Refused(GLM.laid_out(without("embed_tokens")), message="--base"),
        Refused(CASES[0], {"audio_config.rope_parameters.rope_type": "yarn"}),
        Refused(CASES[0], {"audio_config.rope_parameters.partial_rotary_factor": 0.1}),
        Refused(CASES[1], {"use_rope": False}),
        *(
            Refused(GLM, message="--accept no-rotary-positions", options={"runtime": old})
            for old in ("plain", "legacy")
        ),
    ]

    def test_both_layouts_hold_the_same_model(self, benches):
        references = [benches(case).references["audio"] for case in CASES[1:]]
        rows = [reference.embed(reference.preprocess(audio(2.7))) for reference in references]
        np.testing.assert_allclose(*rows, atol=1e-4)

    @pytest.mark.parametrize("case_index", [0, 1], ids=["transformers", "first"])
    def test_flash_attention_gives_the_unaltered_model(self, benches, case_index):
        assert error_with_flash_attention(benches(CASES[case_index]), audio(7.31), skip=1) < 2e-3

    def test_rope_settings_may_lie_beside_the_others(self, benches, tmp_path):
        flat = {"rope_parameters": None, "rope_theta": 700, "partial_rotary_factor": 0.75}
        source = OTHER_ROPE.but({f"audio_config.{key}": value for key, value in flat.items()})(tmp_path / "flat")
        file = vlmconv.convert(source, tmp_path / "flat.gguf", outtype="f16").path
        assert file.read_bytes() == benches(CASES[0]).file("f16").read_bytes()

    def test_a_released_file_is_still_read(self, benches, tmp_path):
        old = released_file(benches(CASES[2]), "7a2b5c315f90730b2d56b0b924aadb91", tmp_path)
        assert_read_alike(old, benches(CASES[0]).file("f16"), tmp_path, audio=41.3)
        (check,) = benches(CASES[2]).checks(old)
        assert check.correctness.right and "no rotary positions" in check.delivery.causes

    def test_text_embeddings_frame_the_audio(self, benches):
        with Mtmd(benches(CASES[0]).file()) as runtime:
            rows = runtime.encode(audio(1)).rows
        np.testing.assert_array_equal(rows[[0, -1]], GLM.tensors()[TABLE][[7, 12]].float().numpy())
