import vlmconv
from tests.families.harness import Case, FamilyChecks, Refused, Tiny, audio, prefixed
from tests.families.harness.checks import LOW_BIT_TYPES
from tests.families.sounds import text_config
from vlmconv.families.granite_speech.convert import ENCODER_DEFAULTS, MODEL_DEFAULTS, QFORMER_DEFAULTS

GRANITE = Tiny({
    "config.json": {
        "architectures": ["GraniteSpeechForConditionalGeneration"], "model_type": "granite_speech",
        "window_size": 12, "downsample_rate": 3, "has_lora_adapter": False,
        "encoder_config": {
            "input_dim": 96, "num_layers": 4, "hidden_dim": 64, "feedforward_mult": 3, "num_heads": 2, "dim_head": 32,
            "output_dim": 42, "context_size": 50, "max_pos_emb": 70, "conv_kernel_size": 7, "conv_expansion_factor": 2,
        },
        "projector_config": {
            "model_type": "blip_2_qformer", "hidden_size": 64, "encoder_hidden_size": 64, "intermediate_size": 160,
            "num_attention_heads": 4, "num_hidden_layers": 2, "cross_attention_frequency": 1,
        },
        "text_config": text_config("granite"),
    },
    "preprocessor_config.json": {"melspec_kwargs": {"hop_length": 160, "n_mels": 48, "sample_rate": 16000}},
})  # fmt: skip
PLUS = GRANITE.but({
    "architectures": ["GraniteSpeechPlusForConditionalGeneration"], "model_type": "granite_speech_plus",
    "encoder_config.cat_hidden_layers": [3, 0], "projector_config.encoder_hidden_size": 192,
})  # fmt: skip

CASES = [
    Case(
        "granite-speech",
        GRANITE,
        inputs=[audio(0.3), audio(2)],
        layouts={"transformers 5": GRANITE.laid_out(prefixed("model."))},
        seconds=(0.2, 20),
    ),
    Case("plus", PLUS, variant=True),
]


class TestGraniteSpeech(FamilyChecks):
    cases = CASES
    low_bit_types = LOW_BIT_TYPES
    refusals = [
        Refused(CASES[0], {"projector_config.layer_norm_eps": 1e-5}),
        Refused(GRANITE.but({"encoder_config.conv_kernel_size": 6}), message="even number of taps"),
        Refused(CASES[1], {"encoder_config.cat_hidden_layers": [1, 2]}, "before its CTC branch"),
    ]
    defaults = [
        ("GraniteSpeechConfig.encoder_config", ENCODER_DEFAULTS),
        ("GraniteSpeechConfig.projector_config", QFORMER_DEFAULTS),
        ("GraniteSpeechConfig", MODEL_DEFAULTS),
    ]

    def test_a_text_model_that_needs_its_adapter_is_warned_of(self, benches):
        source = benches(CASES[0]).source
        assert not vlmconv.plan(source).warnings
        assert "LoRA adapter" in vlmconv.plan(source, set={"has_lora_adapter": True}).warnings[0]
