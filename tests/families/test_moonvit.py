"""The models on Kimi-K2.5's tower."""

from testkit.families.moonvit import GLM5V, KIMI_K31, KIMI_VL, RESIZED
from testkit.harness import FamilyChecks, Refused, edited, image
from testkit.harness.recorded import SAME, RecordedChecks, assert_as_recorded
from vlmconv.mmproj.metadata import u32


class TestGlm5V(FamilyChecks):
    cases = [GLM5V]

    def test_the_markers_are_glms(self, bench):
        assert bench.prompt(image(56, 56)) == "<|begin_of_image|>#<|end_of_image|>"

    def test_another_converters_file_is_not_sized_as_kimis(self, bench, tmp_path):
        def foreign(metadata, _):
            del metadata["vlmconv.vision.family"]
            metadata["clip.vision.image_min_pixels"] = u32(100)  # Still less than a cell.

        (check,) = bench.checks(edited(bench.file(), tmp_path / "foreign.gguf", foreign))
        assert check.passed


class TestKimi(RecordedChecks, FamilyChecks):
    cases = [KIMI_K31, KIMI_VL]
    refusals = [
        Refused(KIMI_K31, {"vision_config.pos_emb_interpolation_mode": "bicubic"}),
        Refused(KIMI_K31, {"vision_config.qkv_hidden_size": 98}),
        Refused(KIMI_VL, {"pad_input": False}),
        Refused(KIMI_VL, {"vision_config.init_pos_emb_height": 6}, "6x6 positions"),
    ]

    def test_the_reference_resizes_kimi_vls_table_as_recorded(self, benches):
        reference = benches(KIMI_VL).references["vision"]
        for media in RESIZED:
            assert_as_recorded(reference.embed(reference.preprocess(media)), KIMI_VL, media, SAME)
