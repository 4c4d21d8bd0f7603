from testkit.dynamic import assert_video_counts
from testkit.families.ling import CASES
from testkit.harness import FamilyChecks, Refused
from testkit.harness.recorded import RecordedChecks


class TestLing(RecordedChecks, FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"vision_config.disable_merger_proj": False}),
        Refused(CASES[0], {"norm_query_embeds": True}),
    ]

    def test_video_counts(self, bench):
        assert_video_counts(bench.file(), lambda *_: None)
