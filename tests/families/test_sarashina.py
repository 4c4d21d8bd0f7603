from testkit.families.sarashina import CASES, SARASHINA
from testkit.harness import FamilyChecks, Refused, image
from testkit.harness.upstream import rows_of
from vlmconv.verification.metrics import relative_error


class TestSarashina(FamilyChecks):
    cases = CASES
    refusals = [Refused(SARASHINA, message="LayerNorm.*--accept final-norm")]

    def test_the_true_model_is_far_from_the_file(self, bench):
        reference, media = bench.references["vision"], image(112, 84)
        (rows,) = rows_of(bench.file(), [media]).values()
        assert relative_error(rows, reference.embed(reference.preprocess(media))) > 0.1
