import pytest

import vlmconv
from tests.families.harness import Case, FamilyChecks, Refused, Tiny, audio
from tests.families.sounds import WHISPER, assert_sound_counts, text_config

HIGGS = Tiny(
    {
        "config.json": {
            "architectures": ["HiggsAudio3Model"], "model_type": "higgs_audio_3", "audio_adapter_type": "stack",
            "projector_type": "mlp", "projector_temporal_downsample": 2, "chunk_size_seconds": 4.0,
            "audio_encoder_config": WHISPER | {"model_type": "higgs_audio_encoder"},
            "text_config": text_config("qwen3"),
        },
    },
    extra={"audio_decoder_proj.text_lm_head.weight": (8, 128), "audio_codebook_embeddings.weight": (3, 128)},
)  # fmt: skip
CASES = [
    Case(
        "higgs-audio",
        HIGGS,
        inputs=[audio(8), audio(5.31)],
        differs=[("last chunk", audio(0.13)), ("last chunk", audio(5.31))],
        seconds=(0.1, 20),
    )
]


class TestHiggsAudio(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"projector_type": "linear", "projector_temporal_downsample": 4, "chunk_size_seconds": 30}),
        Refused(CASES[0], {"audio_encoder_config.model_type": "higgs_audio_encoder_xcodec"}),
    ]

    def test_counts_at_the_ends_of_a_chunk(self, bench):
        assert_sound_counts(bench, [0.03, 3.999, 4.001, 4.025, 4.03, 4.105])
        with pytest.raises(vlmconv.UsageError, match=r"less than 0\.03 s"):
            vlmconv.tokens(bench.file("f16"), audio=0.029)
