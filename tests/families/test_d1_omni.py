from testkit.families.d1_omni import CASES
from testkit.harness import FamilyChecks, Refused, UpstreamChecks


class TestD1Omni(UpstreamChecks, FamilyChecks):
    cases = CASES
    refusals = [Refused(CASES[0], {"audio_config.d_model": 256, "audio_config.conv_kernel_size": 31})]
