import vlmconv
from testkit.families.granite_speech import CASES, GRANITE
from testkit.harness import FamilyChecks, Refused
from testkit.harness.checks import LOW_BIT_TYPES
from vlmconv.families.granite_speech.convert import ENCODER_DEFAULTS, MODEL_DEFAULTS, QFORMER_DEFAULTS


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
