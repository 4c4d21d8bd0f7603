from tests.families.harness import Case, FamilyChecks, Refused, image
from tests.families.harness.peer import rows_of
from tests.families.test_qwen import LIMITS, model
from vlmconv.verification.metrics import relative_error

TOWER = {"embed_dim": 64, "mlp_ratio": 1.5, "hidden_size": 160, "hidden_act": "gelu_pytorch_tanh"}
SARASHINA = model("Sarashina2VisionForCausalLM", "sarashina2_vision", TOWER, LIMITS | {"resample": 2})

CASES = [
    Case(
        "sarashina2",
        SARASHINA,
        inputs=[image(84, 252)],
        differs=[("final norm", image(112, 84)), ("resize filter", image(333, 500))],
        shows={"markers": lambda bench: bench.prompt(image(84, 84)).startswith("<|vision_start|>")},
        options={"accept": "final-norm"},
        remains={"final norm": 2e-3, "resize filter": None, "token count": None},
    )
]


class TestSarashina(FamilyChecks):
    cases = CASES
    refusals = [Refused(SARASHINA, message="LayerNorm.*--accept final-norm")]

    def test_the_true_model_is_far_from_the_file(self, bench):
        reference, media = bench.references["vision"], image(112, 84)
        (rows,) = rows_of(bench.file(), [media]).values()
        assert relative_error(rows, reference.embed(reference.preprocess(media))) > 0.1
