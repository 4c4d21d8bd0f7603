from testkit.families.janus import CASES, DEEPSEEK, JANUS
from testkit.harness import FamilyChecks, Refused
from testkit.harness.checks import LOW_BIT_TYPES
from vlmconv.families.janus.convert import TOWER_DEFAULTS


class TestJanus(FamilyChecks):
    cases = CASES
    low_bit_types = LOW_BIT_TYPES
    refusals = [
        Refused(JANUS, {"vision_config.depth": 3}),
        Refused(JANUS, {"vision_config.use_qk_norm": True}),
        Refused(JANUS, {"vision_config.attention_bias": False}),
        Refused(JANUS.laid_out(files=DEEPSEEK), {"vision_config.cls": "HybridVisionTower"}),
        Refused(JANUS.laid_out(files=DEEPSEEK), {"vision_config.params.model_name": "sam_b_downsample"}),
        Refused(JANUS.laid_out(files=DEEPSEEK), {"aligner_config.params.projector_type": "linear"}),
        Refused(JANUS.laid_out(files=DEEPSEEK), {"aligner_config.params.depth": 3}),
    ]
    defaults = [("JanusVisionConfig", TOWER_DEFAULTS)]
