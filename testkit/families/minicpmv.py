import torch

from testkit.harness import Case, Tiny, image, prefixed

PROCESSOR = "preprocessor_config.json"
# The runtime fixes the table at 70 patches a side, the epsilon, and the resampler's heads at a width of 128.
TOWER = {
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4,
    "image_size": 280, "patch_size": 4,
}  # fmt: skip
MEAN, STD = [0.4, 0.5, 0.6], [0.21, 0.26, 0.31]

V26 = Tiny(
    {
        "config.json": {
            "architectures": ["MiniCPMV"], "model_type": "minicpmv", "version": 2.6, "hidden_size": 256,
            "query_num": 7, "drop_vision_last_layer": False, "image_size": 48,
            "vision_config": TOWER | {"model_type": "siglip"},
        },
        PROCESSOR: {"scale_resolution": 48, "max_slice_nums": 6, "patch_size": 4, "norm_mean": MEAN, "norm_std": STD},
    },
    extra={"llm.model.embed_tokens.weight": (10, 256)},
    # Sharper attention, so that each query depends on few patches and on where they lie.
    values={r"ln_q\.weight": lambda values: values * 2},
)  # fmt: skip
V25 = V26.but({"version": None, "query_num": 96, "drop_vision_last_layer": None})
OMNI = V26.but({"architectures": ["MiniCPMO"], "model_type": "minicpmo", "version": "4.5"})
SPEECH = ("apm.conv1.weight", "audio_projection_layer.linear1.weight", "tts.emb_text.weight")

V46 = Tiny({
    "config.json": {
        "architectures": ["MiniCPMV4_6ForConditionalGeneration"], "model_type": "minicpmv4_6", "insert_layer_id": 1,
        "text_config": {"model_type": "qwen3_5_text", "hidden_size": 160},
        "vision_config": TOWER | {"model_type": "minicpmv4_6_vision"},
    },
    PROCESSOR: {"scale_resolution": 64, "max_slice_nums": 6, "patch_size": 4, "image_mean": MEAN, "image_std": STD},
})  # fmt: skip
SEPARATOR_IDS = {"image_end_id": 5, "slice_start_id": 2, "slice_end_id": 9, "newline_id": 0}
TOKENS = ("Ċ", "a", "<slice>", "b", "c", "</image>", "d", "e", "f", "</slice>")
_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
TOKENIZER = {
    "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
    "tokenizer.json": {
        "added_tokens": [{"id": row, "content": TOKENS[row], **_FLAGS} for row in (2, 5, 9)],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False},
        "model": {"type": "BPE", "vocab": {token: row for row, token in enumerate(TOKENS)}, "merges": []},
    },
}
BARE_47 = Tiny(
    V46.but({"architectures": ["MiniCPMV4_7ForConditionalGeneration"], "model_type": "minicpmv4_7"}).files,
    extra={"language_model.embed_tokens.weight": (12, 160)},
).but({"vision_config.model_type": "minicpmv4_7_vision"})
V47 = BARE_47.but(SEPARATOR_IDS)
OCR = V46.but({
    "architectures": ["MiniCPMOcrForConditionalGeneration"], "model_type": "minicpm_ocr",
    "vision_config.model_type": "minicpm_ocr_vision",
}).laid_out(prefixed("model."))  # fmt: skip
FOUR = {"downsample_mode": "4x"}


def with_last_block(tensors):
    """The block that the model drops may still be stored."""
    return tensors | {name.replace(".1.", ".2."): value for name, value in tensors.items() if "layers.1." in name}


REMAINS = {"resized twice": 2e-2}
REMAINS |= dict.fromkeys(("overview size", "margins", "slice choice", "token count", "position rounding"))
CASES = [
    Case("2.6", V26, remains=REMAINS, inputs=[image(31, 31), image(101, 101), image(125, 75)],
         differs=[("letterboxing", image(125, 75)), ("slice choice", image(40, 25)), ("slice choice", image(90, 20)),
                  ("position rounding", image(300, 66)), ("size rounding", image(96, 48))],
         layouts={"float32": V26.laid_out(dtype=torch.float32)}),
    Case("2.5", V25, remains=REMAINS, inputs=[image(144, 48)], layouts={"all blocks": V25.laid_out(with_last_block)}),
    Case("o-4.5", OMNI.laid_out(lambda tensors: tensors | {name: torch.ones(2, 2) for name in SPEECH}),
         remains=REMAINS),
    Case("tower-as-wide-as-its-ffn-and-the-text",
         V26.but({"hidden_size": 128, "vision_config.hidden_size": 128, "vision_config.intermediate_size": 128}),
         variant=True),
    Case("4.6", V46.laid_out(prefixed("model.")), inputs=[image(75, 125), image(90, 31), image(333, 141)],
         layouts={"bare": V46}),
    Case("4.6-4x", V46.but(FOUR, PROCESSOR).laid_out(prefixed("model.")), inputs=[image(125, 75), image(90, 31)]),
    Case("4.6-4x-plain", V46.but(FOUR), options={"runtime": "plain"}, differs=[("view size", image(75, 125))],
         variant=True),
    Case("4.6-unsliced", V46.but({"slice_mode": False}, PROCESSOR), inputs=[image(90, 31)],
         differs=[("extra slice", image(75, 125))], variant=True),
    Case("4.6-unnumbered", V46.but({"use_image_id": False}, PROCESSOR), variant=True,
         shows={"image numbers": lambda bench: "<image_id>" in bench.prompt(image(64, 64))}),
    Case("4.7", V47.laid_out(prefixed("model."), files=BARE_47.files | TOKENIZER),
         inputs=[image(90, 31), image(150, 131)], layouts={"ids in the config": V47}),
    Case("ocr", OCR.but(FOUR, PROCESSOR), inputs=[image(125, 75), image(90, 31)]),
    Case("ocr-16x-adaptive", OCR.but({"downsample_mode": "16x"}).but({"small_image_upsize": "adaptive"}, PROCESSOR),
         differs=[("small views", image(40, 25))], variant=True),
]  # fmt: skip
