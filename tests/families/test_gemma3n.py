from testkit.families.gemma3n import CASES, GEMMA
from testkit.harness import Case, FamilyChecks, Refused, image, without
from testkit.harness.recorded import SAME, assert_as_recorded
from vlmconv.runtime.libmtmd import Mtmd

#: As at the published size, the fused planes are pooled.
POOLED = Case("gemma-3n", GEMMA.but({"size": {"height": 512, "width": 512}}, "preprocessor_config.json"))


class TestGemma3n(FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"size": {"height": 384, "width": 384}}),
        Refused(CASES[0], {"vision_config.model_args": {"pad_type": ""}}),
        Refused(GEMMA.laid_out(without(r"blocks\.3\.38\.")), message=r"blocks\.3\.38\.\S+ is missing"),
    ]

    def test_the_reference_and_the_file_give_timms_rows(self, benches):
        bench, media = benches(POOLED), image(400, 400)
        reference = bench.references["vision"]
        assert_as_recorded(reference.embed(reference.preprocess(media)), POOLED, media, SAME)
        with Mtmd(bench.file("f16")) as runtime:
            assert_as_recorded(runtime.encode(media).rows, POOLED, media)
