from testkit.families.vibevoice import CASES
from testkit.harness import FamilyChecks, Refused
from vlmconv.families.vibevoice.convert import PYRAMID_DEFAULTS


class TestVibeVoice(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"semantic_tokenizer_encoder_config.rms_norm_eps": 1e-5}),
        Refused(CASES[0], {"acoustic_tokenizer_encoder_config.depths": [1, 2, 1, 10**9]}),
    ]
    defaults = [("VibeVoiceAsrConfig.acoustic_tokenizer_encoder_config", PYRAMID_DEFAULTS)]
