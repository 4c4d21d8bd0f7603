from testkit.dynamic import PIXELS, named, with_tower
from testkit.harness import Case, Tiny, image, prefixed

LIMITS = {"min_pixels": 5000, "max_pixels": 60_000}
SIZE = {"size": {"shortest_edge": 5000, "longest_edge": 60_000}}
VIDEO_SIZE = {"size": {"shortest_edge": 20_000, "longest_edge": 150_000}}
TOWER = {"depth": 3, "num_heads": 4, "patch_size": 14, "spatial_merge_size": 2, "temporal_patch_size": 2}


def model(architecture, model_type, tower, processor, text=None, **files):
    config = {"architectures": [architecture], "model_type": model_type, "vision_config": TOWER | tower}
    config |= text or {"text_config": {"hidden_size": 160}}
    return Tiny({"config.json": config, "preprocessor_config.json": PIXELS | processor, **files})


def in_thinker(tiny, architecture, model_type):
    """The whole Omni model of a thinker."""
    config = {"architectures": [architecture], "model_type": model_type, "thinker_config": tiny.files["config.json"]}
    return Tiny({**tiny.files, "config.json": config}).laid_out(prefixed("thinker."))


def as_transformers_5(tiny):
    config = {key: value for key, value in tiny.files["config.json"].items() if key != "hidden_size"}
    processors = {"image_processor": PIXELS | SIZE, "video_processor": PIXELS | SIZE}
    files = {"config.json": config | {"text_config": {"hidden_size": 160}}, "processor_config.json": processors}
    return tiny.laid_out(prefixed("model."), files=files)


def in_retriever(tiny):
    """ColQwen2, which puts a head of its own after the text model."""
    config = {
        "architectures": ["ColQwen2ForRetrieval"],
        "model_type": "colqwen2",
        "vlm_config": tiny.files["config.json"],
    }
    return tiny.laid_out(prefixed("vlm."), files=tiny.files | {"config.json": config})


FLAT = {"hidden_size": 160}
QWEN2 = model(
    "Qwen2VLForConditionalGeneration", "qwen2_vl", {"embed_dim": 64, "mlp_ratio": 3, "hidden_size": 160}, LIMITS, FLAT
)
SIZES = {"hidden_size": 64, "intermediate_size": 96, "out_hidden_size": 160}
WINDOWED = SIZES | {"depth": 4, "fullatt_block_indexes": [1, 3], "window_size": 112, "hidden_act": "silu"}
QWEN25 = model("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl", WINDOWED, LIMITS, FLAT)
THINKER25 = model("Qwen2_5OmniThinkerForConditionalGeneration", "qwen2_5_omni_thinker", WINDOWED, LIMITS)
QWEN3 = model(
    "Qwen3VLForConditionalGeneration",
    "qwen3_vl",
    SIZES | {"patch_size": 16, "num_position_embeddings": 64, "deepstack_visual_indexes": [2, 1]},
    SIZE | {"patch_size": 16},
    **{"video_preprocessor_config.json": VIDEO_SIZE},
)
QWEN35 = named(with_tower(QWEN3, deepstack_visual_indexes=[]), "Qwen3_5ForConditionalGeneration", "qwen3_5")
THINKER3 = named(QWEN3, "Qwen3OmniMoeThinkerForConditionalGeneration", "qwen3_omni_moe_thinker")

ODD = [image(75, 125), image(333, 500), image(41, 30), image(70, 154)]
VISION = {"only": "vision"}

FIRST = Case("qwen2-vl", QWEN2, inputs=ODD,
             layouts={"transformers 5": as_transformers_5(QWEN2), "retriever": in_retriever(QWEN2)},
             differs=[("thin image", image(300, 10))])  # fmt: skip
SECOND = Case("qwen2.5-vl", QWEN25, inputs=ODD,
              layouts={"transformers 5": as_transformers_5(QWEN25), "retriever": in_retriever(QWEN25)})  # fmt: skip
THIRD = Case("qwen3-vl", QWEN3.laid_out(prefixed("model.")), inputs=[image(128, 128), *ODD], swap=(
    "v.deepstack.1.fc1.weight", "v.deepstack.2.fc1.weight"))  # fmt: skip
CASES = [
    FIRST,
    Case("ffn-as-wide-as-the-tower", with_tower(QWEN2, mlp_ratio=1, hidden_act="gelu"), variant=True),
    SECOND,
    Case("gated-ffn-as-wide-as-the-tower-and-only-windows",
         with_tower(QWEN25, intermediate_size=64, fullatt_block_indexes=[]), variant=True),
    Case("qwen2.5-omni", in_thinker(THINKER25, "Qwen2_5OmniModel", "qwen2_5_omni"), inputs=ODD[:1],
         layouts={"thinker": THINKER25}, options=VISION, variant=True),
    THIRD,
    Case("qwen3-vl-moe", named(QWEN3, "Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe"), variant=True),
    Case("qwen3.5", QWEN35.laid_out(prefixed("model.")), inputs=ODD[:1],
         layouts={"transformers 5.5": QWEN35.laid_out(prefixed("model.language_model."))}),
    *(Case(model_type, named(QWEN35, f"{stem}ForConditionalGeneration", model_type), variant=stem != "Qwen4")
      for stem, model_type in [("Qwen3_5Moe", "qwen3_5_moe"), ("Qwen4Exp", "qwen4_exp"), ("Qwen4", "qwen4"),
                               ("Qwen4Moe", "qwen4_moe")]),
    Case("qwen3-omni", in_thinker(THINKER3, "Qwen3OmniMoeForConditionalGeneration", "qwen3_omni_moe"), inputs=ODD[:1],
         layouts={"thinker": THINKER3}, options=VISION, variant=True),
]  # fmt: skip
