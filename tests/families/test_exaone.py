import vlmconv
from testkit.families.exaone import CASES
from testkit.harness import FamilyChecks, Refused, video
from vlmconv.families.exaone.convert import Exaone45
from vlmconv.runtime.libmtmd import Mtmd


class TestExaone(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"vision_config.num_key_value_heads": 4}, "qkv"),
        Refused(CASES[0], {"vision_config.window_size": 56}),
    ]
    defaults = [("Exaone4_5_VisionConfig", Exaone45.tower_defaults)]

    def test_each_video_frame_is_an_image(self, benches):
        with Mtmd(file := benches(CASES[0]).file()) as runtime:
            (cost,) = vlmconv.tokens(file, video="112x112:4").inputs
            assert (cost.tokens, runtime.count(video(112, 112, 4))) == (4 * 16, 4 * 16)
