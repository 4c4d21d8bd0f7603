import numpy as np
import pytest
import torch

import vlmconv
from testkit.dynamic import PIXELS, assert_video_counts, whole_video_count
from testkit.families.qwen import CASES, FIRST, LIMITS, QWEN2, QWEN3, SECOND, THINKER3, THIRD, VISION
from testkit.harness import FamilyChecks, Published, Refused, edited, image, video, without
from vlmconv.families.qwen import convert as qwen
from vlmconv.mmproj.metadata import string, u32
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.projectors.graphs.dynamic import processor_size, runtime_size
from vlmconv.runtime.libmtmd import Mtmd
from vlmconv.runtime.media import Image
from vlmconv.verification.metrics import relative_error

_OWN_PROCESSOR = [
    "Qwen2-VL-2B-Instruct", "Qwen2-VL-2B-Instruct-AWQ", "Qwen2-VL-7B-finetune-AIN", "Qwen2.5-VL-3B-Instruct",
    "Qwen2.5-VL-7B-Instruct", "Qwen2.5-VL-7B-resave-tf5.1", "Qwen3-VL-4B-Instruct", "Qwen3-VL-8B-llamafactory",
    "Qwen3.5-0.8B",
]  # fmt: skip
_PROCESSOR = {"preprocessor_config.json": PIXELS | LIMITS}
_LENDERS = {
    "Qwen2-VL-2B-Instruct": ["Qwen2-VL-7B-Instruct"],
    "Qwen2.5-VL-3B-Instruct": [
        "Qwen2.5-VL-7B-resave-tf4.55",
        "Qwen2.5-VL-7B-resave-tf4.57",
        "Qwen2.5-VL-32B-merged-tf5.1",
    ],
    "Qwen3-VL-4B-Instruct": ["Qwen3-VL-2B-Instruct", "Qwen3-VL-4B-Thinking-FP8"],
}
_CONFIGS = {
    qwen.Qwen2VL: ["Qwen2VL"], qwen.Qwen25VL: ["Qwen2_5_VL"], qwen.Qwen25Omni: ["Qwen2_5OmniThinker"],
    qwen.Qwen3VL: ["Qwen3VL", "Qwen3VLMoe"], qwen.Qwen35: ["Qwen3_5", "Qwen3_5Moe", "Qwen4Exp"],
    qwen.Qwen4: ["Qwen4", "Qwen4Moe"], qwen.Qwen3Omni: ["Qwen3OmniMoeThinker"],
}  # fmt: skip


class TestQwen(FamilyChecks):
    cases = CASES
    published = [
        *map(Published, _OWN_PROCESSOR),
        *(Published(name, borrow=lender) for lender, names in _LENDERS.items() for name in names),
        Published("Qwen2.5-Omni-7B", options=VISION),
        Published("Ke-Omni-R-3B-thinker-only", borrow="Qwen2.5-Omni-3B", files=_PROCESSOR, options=VISION),
    ]
    refusals = [
        Refused(FIRST, {"vision_config.temporal_patch_size": 1}, "temporal_patch_size is 1"),
        Refused(FIRST, {"vision_config.spatial_merge_size": 4}, "spatial_merge_size is 4"),
        Refused(FIRST, {"vision_config.rope_parameters.rope_theta": 500}, "rope_theta is 500"),
        Refused(FIRST, {"vision_config.num_heads": 32}, "multiple of 4"),
        Refused(FIRST, {"vision_config.hidden_act": "relu"}, "hidden_act is 'relu'"),
        Refused(FIRST, {"hidden_size": 96}, "the text model's width is 96"),
        Refused(FIRST, {"min_pixels": 70_000}, "is above the most"),
        Refused(FIRST, {"patch_size": 16}, "patches have a side of 14"),
        Refused(SECOND, {"vision_config.fullatt_block_indexes": [1]}, "every n-th block"),
        Refused(SECOND, {"vision_config.fullatt_block_indexes": [1, 2, 3]}, "every n-th block"),
        Refused(SECOND, {"vision_config.window_size": 56}, "always 112 pixels"),
        Refused(THIRD, {"vision_config.deepstack_visual_indexes": [1, 3]}, "one of the 3 blocks"),
        Refused(THIRD, {"vision_config.deepstack_visual_indexes": [1, 1]}, "one of the 3 blocks"),
        Refused(THIRD, {"vision_config.deepstack_visual_indexes": [1]}, "no rule for tensor"),
        Refused(THIRD, {"vision_config.deepstack_visual_indexes": [2, 1, 0]}, r"merger_list\.2\S* is missing"),
        Refused(THIRD, {"vision_config.num_position_embeddings": 81}, "9x9 positions"),
        Refused(SECOND, {"vision_config.fullatt_block_indexes": [0, 1, 2, 3]}, "an n above 1"),
        Refused(
            SECOND, {"vision_config.out_hidden_size": None}, "out_hidden_size is absent, so it has the default 3584"
        ),
        Refused(QWEN2.laid_out(without("patch_embed")), message="visual.patch_embed.proj.weight is missing"),
    ]
    defaults = [
        ("Qwen2VLImageProcessorPil", qwen.Qwen2VL.processor_defaults),
        *(
            (f"{stem}Config.vision_config", converter.tower_defaults)
            for converter, stems in _CONFIGS.items()
            for stem in stems
        ),
    ]

    @pytest.mark.parametrize("base", [FIRST, SECOND, THIRD], ids=lambda case: case.name)
    def test_epsilon_is_the_towers(self, benches, base, tmp_path):
        """It is too small to show in the embeddings, and the text model's is another."""
        file = tmp_path / "mmproj.gguf"
        vlmconv.convert(benches(base).source, outfile=file)
        norm = benches(base).references["vision"].skeleton().visual.blocks[0].norm1
        eps = getattr(norm, "eps", None) or norm.variance_epsilon
        assert read_mmproj(file).metadata["clip.vision.attention.layer_norm_epsilon"].value == pytest.approx(eps)

    def test_llama_cpps_omni_type_without_limits(self, benches, tmp_path):
        def as_llama_cpp_writes_it(metadata, _):
            metadata["clip.projector_type"] = string("qwen2.5o")
            del metadata["clip.vision.image_min_pixels"], metadata["clip.vision.image_max_pixels"]

        file = edited(benches(SECOND).file(), tmp_path / "omni.gguf", as_llama_cpp_writes_it)
        assert not vlmconv.inspect(file).faults
        assert benches(SECOND).checks(file)[0].passed
        with Mtmd(file) as runtime:
            for size in [(41, 30), (333, 500), (2100, 1700)]:
                (cost,) = vlmconv.tokens(file, image=size).inputs
                assert (cost.tokens, cost.training_tokens) == (runtime.count(image(*size)), None)

    def test_inspect_finds_a_wrong_projection_dim(self, benches, tmp_path):
        wrong = {"clip.vision.projection_dim": u32(96)}
        file = edited(benches(SECOND).file(), tmp_path / "wrong.gguf", lambda metadata, _: metadata.update(wrong))
        assert any("reshapes its output" in fault for fault in vlmconv.inspect(file).faults)

    def test_the_models_own_placeholders_expand(self, benches):
        prompt = "<|vision_start|><|image_pad|><|vision_end|> and <|vision_start|><|video_pad|><|vision_end|>"
        result = vlmconv.tokens(benches(FIRST).file(), image="84x112", video="84x84:3", prompt=prompt)
        pair = "<|vision_start|>[9 video tokens]<|vision_end|>"
        assert result.prompt == f"<|vision_start|>[12 image tokens]<|vision_end|> and {pair}{pair}"

    def test_a_large_mask_gets_a_warning(self, benches):
        def warnings(max_pixels):
            return " ".join(vlmconv.plan(benches(SECOND).source, set={"max_pixels": max_pixels}).warnings)

        assert "mask of 16 GiB" in warnings(12_845_056)
        assert "mask" not in warnings(4096 * 28 * 28)

    @pytest.mark.parametrize("base", [FIRST, SECOND, THIRD], ids=lambda case: case.name)
    def test_each_frame_of_a_pair_meets_its_own_kernel(self, benches, base):
        reference = benches(base).references["vision"]
        clip = video(3 * reference.cell, 4 * reference.cell, 2)
        first, second = (reference.preprocess(Image(frame)) for frame in clip.frames)
        frames = [inputs["pixel_values"].unflatten(1, (3, 2, -1))[:, :, 0] for inputs in (first, second)]
        expected = reference.embed(first | {"pixel_values": torch.stack(frames, 2).flatten(1)})
        with Mtmd(benches(base).file()) as runtime:
            assert relative_error(runtime.encode(clip).rows, expected) < 2e-3

    def test_video_counts_with_limits_for_each_frame(self, benches):
        reference = benches(FIRST).references["vision"]
        assert_video_counts(benches(FIRST).file(), lambda w, h, frames: -(-frames // 2) * reference.count(image(w, h)))

    def test_video_counts_with_limits_for_all_frames(self, benches):
        assert_video_counts(benches(THIRD).file(), whole_video_count(32, 20_000, 150_000), presized=True)


def test_absent_size_limits_are_those_of_the_published_checkpoints(tmp_path):
    plan = vlmconv.plan(QWEN3.but({"size": None}, "preprocessor_config.json")(tmp_path))
    assert [plan.metadata[f"clip.vision.image_{end}_pixels"].plain() for end in ("min", "max")] == [2**16, 2**24]
    assert sum("published checkpoints" in line for line in plan.warnings) == 1


@pytest.mark.parametrize("key", ["image_mean", "image_std"])
def test_an_absent_mean_or_std_is_not_guessed(tmp_path, key):
    source = QWEN3.but({key: None}, "preprocessor_config.json")(tmp_path)
    with pytest.raises(vlmconv.PlanError, match=rf"--set '{key}=\[0.5,0.5,0.5\]'"):
        vlmconv.plan(source)
    assert vlmconv.plan(source, set=f"{key}=[0.5,0.5,0.5]").metadata[f"clip.vision.{key}"].plain() == [0.5] * 3


def test_a_processor_that_does_not_resize_is_refused(tmp_path):
    source = QWEN3.but({"do_resize": False}, "preprocessor_config.json")(tmp_path)
    with pytest.raises(vlmconv.PlanError, match="--set do_resize=true"):
        vlmconv.plan(source)
    assert vlmconv.plan(source, set="do_resize=true")


def test_qwen3_omni_can_give_up_deepstack(tmp_path):
    source, file = THINKER3(tmp_path), tmp_path / "mmproj.gguf"
    assert "n_deepstack_layers=int:2" in " ".join(vlmconv.plan(source).warnings)
    settings = {"vision_config.deepstack_visual_indexes": []}
    vlmconv.convert(source, outfile=file, set=settings)
    assert not any(name.startswith("v.deepstack") for name in read_mmproj(file).tensors)
    assert vlmconv.verify(file, source, set=settings).checks[0].passed


def test_the_processors_rule_is_that_of_transformers():
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    for width, height in np.exp(np.random.default_rng(0).uniform(4, 9, (2000, 2))).astype(int).tolist():
        assert (
            processor_size(width, height, 28, (50_000, 1_003_520))
            == smart_resize(height, width, 28, 50_000, 1_003_520)[::-1]
        )


def test_the_runtime_rounds_halves_either_way():
    assert runtime_size(70, 98, 28, (0, 0), half_even=True) == (56, 112)
    assert runtime_size(70, 98, 28, (0, 0)) == (84, 112)
