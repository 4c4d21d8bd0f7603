"""The runtime fixes the overview at 1024 pixels and needs SAM's third block, whose global attention takes most of the
time here, in proportion to the number of heads."""

from dataclasses import replace

import pytest
import torch

import vlmconv
from tests.families.harness import Case, FamilyChecks, Published, Refused, Tiny, as_saved, image, prefixed
from tests.families.harness.checkpoints import write_files
from tests.families.harness.published import weightless, write_weightless
from tests.families.released import assert_read_alike, released_file
from vlmconv.families.deepseek_ocr import convert as deepseek_ocr
from vlmconv.families.deepseek_ocr import convert_ocr2 as deepseek_ocr2
from vlmconv.families.deepseek_ocr.convert_sam import SAM_DEFAULTS
from vlmconv.formats.reader import read_mmproj
from vlmconv.runtime.libmtmd import Mtmd
from vlmconv.verification.metrics import USUAL_COSTS, token_errors

PROCESSOR = "preprocessor_config.json"
SAM, ENCODER = "vision_config.sam_config", "vision_config.encoder_config"


def original(architecture, encoder, **beside):
    """DeepSeek's form of config. It states neither SAM's window nor the width of its neck."""
    sam = {"width": 32, "layers": 3, "heads": 1, "global_attn_indexes": [2, 5, 8, 11], "downsample_channels": [8, 64]}
    return {
        "config.json": {
            "architectures": [architecture], "model_type": "deepseek_vl_v2", "hidden_size": 160,
            "language_config": {"hidden_size": 160}, "projector_config": {"projector_type": "linear", "n_embed": 160},
            "vision_config": {"image_size": 1024, "width": {"sam_vit_b": sam, **encoder}, **beside},
        },
        "processor_config.json": {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "normalize": True},
    }  # fmt: skip


def converted(name, model_type, encoder):
    """transformers' form of config."""
    sam = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 1, "mlp_dim": 128}
    return {
        "config.json": {
            "architectures": [f"{name}ForConditionalGeneration"], "model_type": model_type,
            "text_config": {"hidden_size": 160},
            "vision_config": {"sam_config": sam | {"downsample_channels": [8, 64]}, "encoder_config": encoder},
        },
        PROCESSOR: {"size": {"height": 1024, "width": 1024}},
    }  # fmt: skip


def as_published(tensors):
    """DeepSeek's names, with the patch embedding that its CLIP stores and never uses."""
    saved = prefixed("model.")(as_saved(tensors))
    unused = {"model.vision_model.embeddings.patch_embedding.weight": torch.ones(2, 3, 14, 14)}
    return saved | unused if "model.image_newline" in saved else saved


def narrowed(model):
    """A thin neck, and settings unlike the defaults. Without position tables, tiles can match too."""
    changes = {f"{SAM}.output_channels": 12, f"{SAM}.window_size": 6}
    pixels = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.21, 0.26, 0.31], "min_patches": 1, "max_patches": 5}
    return model.but(changes).but(pixels, PROCESSOR)


def without_positions(model):
    return replace(model, values={r"pos_embed|position_embedding": lambda values: 0 * values})


CLIP = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 5, "num_attention_heads": 4}
ORIGINAL_CLIP = {"clip-l-14-224": {"width": 64, "layers": 5, "heads": 4, "image_size": 224, "patch_size": 14}}
QWEN2 = CLIP | {"intermediate_size": 96, "num_key_value_heads": 2}

OCR = Tiny(original("DeepseekOCRForCausalLM", ORIGINAL_CLIP))
UNLIMITED = Tiny(converted("UnlimitedOcr", "unlimited_ocr", CLIP))
# The real config leaves these sizes to the code. llama.cpp's converter looks for them beside `width`.
SIZES = {"layers": 5, "intermediate_size": 96, "num_attention_heads": 4}
ORIGINAL_OCR2 = Tiny(original("DeepseekOCR2ForCausalLM", {"qwen2-0-5b": QWEN2 | {"dim": 64}}, **SIZES))
OCR2 = Tiny(converted("DeepseekOcr2", "deepseek_ocr2", QWEN2 | {"rope_parameters": {"rope_theta": 1e6}}))
NARROW_OCR2 = narrowed(OCR2).but({f"{ENCODER}.rms_norm_eps": 1e-2})
#: Tiles get CLIP's positions only at the published width.
CLIP_L = narrowed(UNLIMITED).but({
    f"{ENCODER}.hidden_size": 1024, f"{ENCODER}.num_attention_heads": 16, f"{ENCODER}.num_hidden_layers": 2,
    f"{SAM}.downsample_channels": [8, 1024],
})  # fmt: skip
PAGE = image(902, 451)
PAGES = Case("clip-l", CLIP_L, inputs=[PAGE], variant=True)
TWO_HEADS = {f"{SAM}.num_attention_heads": 2}
SIDES = (300, 2500)
ROWS = ("v.image_newline", "v.view_seperator")

REMAINS = {"tile positions": None, "odd margin": None, "resized twice": 5e-2}
CASES = [
    Case("deepseek-ocr", OCR.laid_out(as_published), remains=REMAINS, inputs=[image(331, 203)], sides=SIDES, swap=ROWS,
         differs=[("odd margin", image(333, 200))], costly=True),
    Case("unlimited-ocr", Tiny(original("UnlimitedOCRForCausalLM", ORIGINAL_CLIP)).laid_out(as_published), variant=True,
         layouts={"transformers": UNLIMITED.laid_out(prefixed("model."))}),
    Case("unlimited-ocr-narrow", narrowed(UNLIMITED), remains=REMAINS, costly=True, sides=SIDES, swap=ROWS,
         differs=[("tile positions", image(400, 800))], thorough=True),
    Case("tiles-without-positions", without_positions(narrowed(UNLIMITED)), inputs=[image(1100, 1100)], variant=True),
    PAGES,
    Case("deepseek-ocr-2", ORIGINAL_OCR2.laid_out(as_published), variant=True,
         layouts={"transformers": OCR2.laid_out(prefixed("model."))}),
    Case("two-heads", narrowed(OCR2).but(TWO_HEADS), inputs=[image(800, 400)], variant=True, thorough=True),
    Case("deepseek-ocr-2-narrow", NARROW_OCR2, remains={"odd margin": None, "resized twice": 5e-2}, sides=SIDES,
         swap=("v.blk.0.ln1.weight", "v.blk.0.ln2.weight"), inputs=[PAGE], costly=True),
    Case("deepseek-ocr-2-plain", NARROW_OCR2, differs=[("tile positions", image(900, 450))], variant=True,
         options={"runtime": "plain"}),
]  # fmt: skip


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
