"""The runtime fixes the overview at 1024 pixels and needs SAM's third block, whose global attention takes most of the
time here, in proportion to the number of heads."""

from dataclasses import replace

import pytest
import torch

import vlmconv
from testkit.families.deepseek_ocr import (
    CASES,
    CLIP_L,
    ENCODER,
    OCR,
    OCR2,
    PAGE,
    PAGES,
    SAM,
    UNLIMITED,
    as_published,
    original,
)
from testkit.harness import Case, FamilyChecks, Published, Refused
from testkit.harness.checkpoints import write_files
from testkit.harness.published import weightless, write_weightless
from testkit.released import assert_read_alike, released_file
from vlmconv.families.deepseek_ocr import convert as deepseek_ocr
from vlmconv.families.deepseek_ocr import convert_ocr2 as deepseek_ocr2
from vlmconv.families.deepseek_ocr.convert_sam import SAM_DEFAULTS
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.runtime.libmtmd import Mtmd
from vlmconv.verification.metrics import USUAL_COSTS, token_errors


class TestDeepSeekOCR(FamilyChecks):
    cases = CASES
    published = (Published("DeepSeek-OCR", [as_published]), Published("DeepSeek-OCR-resave-fp32", [as_published]))
    refusals = [
        Refused(weightless(OCR), {"projector_config.projector_type": "mlp_gelu"}),
        Refused(weightless(OCR), {"vision_config.width.sam_vit_b.global_attn_indexes": [0]}),
        Refused(weightless(UNLIMITED), {f"{SAM}.layer_norm_eps": 1e-5, f"{SAM}.use_rel_pos": False}),
        Refused(weightless(UNLIMITED), {f"{SAM}.image_size": 512, f"{SAM}.patch_size": 8}),
        Refused(weightless(UNLIMITED), {f"{ENCODER}.hidden_act": "gelu", f"{ENCODER}.layer_norm_eps": 1e-6}),
        Refused(weightless(UNLIMITED), {"tile_size": 768, "size.height": 1280, "crop_to_patches": False}),
        Refused(weightless(UNLIMITED), {"background_color": [0, 0, 0], "max_patches": 300}),
        Refused(weightless(OCR2), {f"{ENCODER}.rope_parameters.rope_theta": None, f"{ENCODER}.hidden_act": "gelu"}),
        Refused(
            weightless(OCR2), {f"{ENCODER}.rope_parameters.rope_type": "yarn", f"{ENCODER}.use_sliding_window": True}
        ),
        Refused(weightless(UNLIMITED.but({f"{SAM}.num_hidden_layers": 2})), message="without global attention"),
    ]
    defaults = [
        ("UnlimitedOcrConfig.vision_config.sam_config", SAM_DEFAULTS),
        ("DeepseekOcr2Config.vision_config.sam_config", SAM_DEFAULTS),
        ("UnlimitedOcrConfig.vision_config.encoder_config", deepseek_ocr.ENCODER_DEFAULTS),
        ("DeepseekOcr2Config.vision_config.encoder_config", deepseek_ocr2.ENCODER_DEFAULTS),
        ("DeepseekOcr2ImageProcessorPil", deepseek_ocr2.DeepSeekOCR2.processor_defaults),
    ]

    @pytest.mark.parametrize(("scale", "outtype"), [(2**-8, "f16"), (2**8, "f16"), (1, "q8_0")])
    def test_every_token_of_a_tile_finds_its_position(self, benches, scale, outtype):
        """However large SAM's output is beside CLIP's table."""
        bench = benches(Case("scaled", replace(CLIP_L, values={r"proj\.conv2": lambda kernel: scale * kernel})))
        reference = bench.references["vision"]
        with Mtmd(bench.file(outtype), flash_attention=True) as runtime:
            errors = token_errors(runtime.encode(PAGE).rows, reference.embed(reference.preprocess(PAGE)))
        assert errors.max() < USUAL_COSTS[outtype]

    def test_the_lookup_is_read_and_can_be_left_out(self, benches, tmp_path):
        plain = vlmconv.convert(benches(PAGES).source, tmp_path / "plain.gguf", outtype="f16", runtime="plain")
        assert "vlmconv.workarounds" not in plain.plan.metadata and "wrong axes" in " ".join(plain.plan.warnings)
        assert_read_alike(plain.path, benches(PAGES).file("f16"), tmp_path, image=(1240, 1754))

    def test_a_released_file_is_still_read(self, benches, tmp_path):
        old = released_file(benches(CASES[-1]), "8d452befbcb1d7614c1bfae8ddd5f322", tmp_path)
        assert_read_alike(old, benches(CASES[-2]).file("f16"), tmp_path, image=(1240, 1754))

    def test_the_stored_table_gives_the_models_at_both_sizes(self, benches):
        own, stored = (read_mmproj(benches(case).file()).tensors["v.sam.pos_embd.weight"] for case in CASES[:-3:-1])

        def resized(table, side, antialias):
            values = torch.tensor(table.numpy()).reshape(1, *table.shape[-3:]).permute(0, 3, 1, 2)
            return torch.nn.functional.interpolate(values, (side, side), mode="bicubic", antialias=antialias)

        for side in (64, 48):
            torch.testing.assert_close(resized(stored, side, False), resized(own, side, True), atol=5e-5, rtol=0)


def test_the_second_model_plans_at_its_real_size(tmp_path):
    """Its config states one size of the Qwen2 encoder, and a last width of SAM that the model does not have."""
    sam = {"width": 768, "layers": 12, "heads": 12, "downsample_channels": [512, 1024]}
    files = original("DeepseekOCR2ForCausalLM", {"sam_vit_b": sam, "qwen2-0-5b": {"dim": 896}})
    plan = vlmconv.plan(write_weightless(write_files(tmp_path, files), [as_published]))
    (tmp_path / "model.safetensors").unlink()
    keys = ("block_count", "feed_forward_length", "attention.head_count", "attention.head_count_kv")
    assert [plan.metadata[f"clip.vision.{key}"].value for key in keys] == [24, 4864, 14, 2]
