import vlmconv
from testkit.families.kanana import CASES, NAMES, with_projector
from testkit.harness import Case, FamilyChecks, Refused, image
from testkit.harness.checkpoints import write_files
from testkit.harness.checks import EXACT, explain
from testkit.harness.published import write_weightless
from testkit.harness.recorded import RecordedChecks


class TestKanana(RecordedChecks, FamilyChecks):
    cases = CASES
    refusals = [
        Refused(CASES[0], {"projector_config.depth": 0}, "depth"),
        Refused(CASES[0], {"projector_config.feature_layer_index": [-1, -2]}, "feature_layer_index"),
        Refused(CASES[0], {"projector_config.feature_layer_index": 4}, "feature_layer_index"),
        Refused(CASES[0], {"projector_config.merge_size": 3}, "spatial_merge_size is 2"),
        Refused(CASES[0], {"projector_config.output_hidden_size": 96}, "text model's width is 160"),
        Refused(CASES[0], {"projector_config.pos_emb_size": 64}, "64 positions"),
        Refused(CASES[0], {"projector_config.prenorm": True}, "norm"),
    ]

    def test_the_steps_without_recorded_outputs(self, benches):
        bench = benches(Case("prenorm", with_projector({"prenorm": True})))
        for check in bench.checks(bench.file("f32"), [image(45, 5), image(3, 17)]):
            assert check.passed and check.delivery.residual_error < EXACT, explain(check)


def test_the_published_sizes_plan(tmp_path):
    """The defaults of Kakao's code, and the processor's file of kanana-1.5-v-3b-instruct."""
    processor = {"max_pixels": 1254400, "merge_size": 2, "min_pixels": 78400, "patch_size": 14}
    sections = {"vision_config": {}, "projector_config": {}, "text_config": {"hidden_size": 2048}}
    write_files(tmp_path, {"config.json": NAMES | sections, "preprocessor_config.json": processor})
    plan = vlmconv.plan(write_weightless(tmp_path))
    (tmp_path / "model.safetensors").unlink()
    assert plan.metadata["clip.vision.block_count"].value == 32
