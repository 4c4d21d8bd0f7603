from testkit.harness import Case, Tiny, as_saved, image, prefixed, renamed
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.projectors.graphs import graphs_of

TOWER = {
    "model_type": "siglip_vision_model", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3,
    "num_attention_heads": 4, "image_size": 48, "patch_size": 8, "layer_norm_eps": 1e-2, "vision_use_head": False,
}  # fmt: skip
TEXT = {"hidden_size": 160, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
PIXELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.21, 0.26, 0.31], "size": {"height": 48, "width": 48}}

GEMMA3 = Tiny({
    "config.json": {
        "architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "mm_tokens_per_image": 9,
        "text_config": TEXT | {"model_type": "gemma3_text"}, "vision_config": TOWER,
    },
    "preprocessor_config.json": PIXELS | {"resample": 2, "image_seq_length": 9},
})  # fmt: skip
PALIGEMMA = Tiny({
    "config.json": {
        "architectures": ["PaliGemmaForConditionalGeneration"], "model_type": "paligemma", "projection_dim": 160,
        "text_config": TEXT | {"model_type": "gemma2"}, "vision_config": TOWER,
    },
    "preprocessor_config.json": PIXELS | {"resample": 3},
})  # fmt: skip
COLPALI = PALIGEMMA.files | {
    "config.json": {"architectures": ["ColPaliForRetrieval"], "vlm_config": PALIGEMMA.files["config.json"]}
}
PAN_AND_SCAN = {
    "do_pan_and_scan": True,
    "pan_and_scan_min_crop_size": 20,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


def graph_of(path):
    file = read_mmproj(path)
    return graphs_of(file.metadata, file.tensors)[0]


googles = renamed({r"^vision_tower\.": "vision_tower.vision_model."})

CASES = [
    Case(
        "gemma-3",
        GEMMA3.laid_out(googles),
        inputs=[image(77, 77)],
        differs=[("letterboxing", image(90, 41))],
        layouts={"saved": GEMMA3.laid_out(as_saved), "in memory": GEMMA3.laid_out(prefixed("model."))},
    ),
    Case("gemma-3-ffn-as-wide-as-the-tower", GEMMA3.but({"vision_config.intermediate_size": 64}), variant=True),
    Case("gemma-3-pan-and-scan", GEMMA3.but(PAN_AND_SCAN, "preprocessor_config.json"),
         differs=[("pan and scan", image(96, 48))], variant=True),
    Case(
        "paligemma",
        PALIGEMMA.laid_out(googles),
        inputs=[image(77, 77), image(90, 41), image(23, 41)],
        shows={"bidirectional prefix": lambda bench: not graph_of(bench.file()).non_causal},
        layouts={"saved": PALIGEMMA.laid_out(as_saved), "colpali": PALIGEMMA.laid_out(prefixed("vlm."), files=COLPALI)},
    ),
    Case("paligemma-plain", PALIGEMMA, options={"runtime": "plain"}, differs=[("letterboxing", image(90, 41))],
         variant=True),
    Case("paligemma-silu", PALIGEMMA.but({"vision_config.hidden_act": "silu"}), variant=True),
    Case("paligemma-quick-gelu", PALIGEMMA.but({"vision_config.hidden_act": "quick_gelu"}), variant=True),
]  # fmt: skip
