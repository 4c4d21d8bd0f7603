from tests.families.dynamic import assert_refused
from tests.families.harness import Case, FamilyChecks, Tiny, audio, prefixed
from tests.families.sounds import EXTRACTOR, STACKING_WIDTH, text_config

VOXTRAL = Tiny({
    "config.json": {
        "architectures": ["VoxtralForConditionalGeneration"], "model_type": "voxtral", "projector_hidden_act": "gelu",
        "audio_config": {
            "model_type": "voxtral_encoder", "hidden_size": STACKING_WIDTH, "intermediate_size": 4 * STACKING_WIDTH,
            "num_hidden_layers": 3, "num_attention_heads": 2, "num_mel_bins": 40,
        },
        "text_config": text_config("llama"),
    },
    "preprocessor_config.json": EXTRACTOR,
})  # fmt: skip

CASES = [
    Case(
        "voxtral",
        VOXTRAL,
        inputs=[audio(33.3)],
        differs=[("averaged frames", audio(2.7))],
        layouts={"transformers 5": VOXTRAL.laid_out(prefixed("model."))},
        seconds=(5, 50),
    )
]


class TestVoxtral(FamilyChecks):
    cases = CASES

    def test_refusals(self, bench, case):
        assert_refused(bench.source, {"projector_hidden_act": "silu"}, "projector_hidden_act is")
        assert_refused(bench.source, {"audio_config.intermediate_size": 650}, "whole number of frames")

    def test_a_width_that_would_abort_the_runtime_is_refused(self, tmp_path):
        narrow = VOXTRAL.but({"audio_config.hidden_size": 64, "audio_config.intermediate_size": 256})
        assert_refused(narrow(tmp_path), {}, "makes 188 rows of a chunk, but it expects 187")
