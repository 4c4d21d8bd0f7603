from dataclasses import replace

import torch

from testkit.harness import Case, Tiny, as_saved, image, prefixed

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
