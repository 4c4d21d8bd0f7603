from testkit.families.paddleocr import CASES
from testkit.harness import FamilyChecks, Refused
from vlmconv.families.paddleocr import convert as paddleocr


class TestPaddleOcr(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"vision_config.hidden_act": "silu"}),
        Refused(CASES[0], {"vision_config.spatial_merge_size": 4}),
        Refused(CASES[0], {"vision_config.rope_parameters.rope_theta": 100}),
    ]
    defaults = [
        ("PaddleOCRVLConfig.vision_config", paddleocr.TOWER_DEFAULTS),
        ("PaddleOCRVLImageProcessorPil", paddleocr.PaddleOcrVL.processor_defaults),
    ]
