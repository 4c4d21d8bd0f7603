import vlmconv
from tests.families.harness import Case, FamilyChecks, Refused, image, prefixed, video
from tests.families.test_qwen import LIMITS, WINDOWED, model
from vlmconv.families.exaone.convert import Exaone45
from vlmconv.runtime.libmtmd import Mtmd

TOWER = WINDOWED | {"num_key_value_heads": 2}
EXAONE = model("Exaone4_5_ForConditionalGeneration", "exaone4_5", TOWER, LIMITS).laid_out(prefixed("model."))

CASES = [Case("exaone-4.5", EXAONE, inputs=[image(333, 500), image(41, 30), image(70, 154)])]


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
