from testkit.families.voxtral_realtime import CASES
from testkit.harness import FamilyChecks, Refused
from vlmconv.families.voxtral_realtime.convert import TOWER_DEFAULTS


class TestVoxtralRealtime(FamilyChecks):
    cases = CASES
    refusals = [Refused(CASES[0], {"audio_config.rope_parameters.rope_theta": 10000})]
    defaults = [("VoxtralRealtimeConfig.audio_config", TOWER_DEFAULTS)]
