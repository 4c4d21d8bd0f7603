from testkit.families.qwen_vl import CASES
from testkit.harness import FamilyChecks, Published, Refused
from testkit.harness.recorded import RecordedChecks


class TestQwenVL(RecordedChecks, FamilyChecks):
    cases = CASES
    published = (Published("Qwen-VL-Chat"),)
    refusals = [
        Refused(CASES[0], {"hidden_size": 128}, "text model's width is 128"),
        Refused(CASES[0], {"visual.n_queries": 16}, "query|pos_embed"),
        Refused(CASES[0], {"visual.mlp_ratio": 2}, "mlp|ffn"),
        Refused(CASES[0], {"visual": None}, "QWenLMHeadModel|vision"),
    ]
