"""The models on MoonViT: Kimi-VL, Kimi-K2.5, Kimi-K3 and GLM-5V."""

from vlmconv.core.declaration import Affects, Difference, Model

MARKERS = Difference(
    "markers",
    "llama.cpp omits the `image<|media_content|>` before an image",
    affects=Affects.PROMPT,
    source="tools/mtmd/mtmd.cpp:1267 (init_vision)",
)
SIDE_LIMIT = Difference(
    "side limit",
    "llama.cpp allows 512 patches along a side",
    "Resize a long image first.",
    only_if="the processor has another limit",
    source="tools/mtmd/mtmd-image.cpp:828 (mtmd_image_preprocessor_kimik25::preprocess)",
)
LETTERBOXING = Difference(
    "letterboxing",
    "llama.cpp rescales an image to whole tokens; the processor only pads it",
    preprocess=True,
    source="tools/mtmd/mtmd-image.cpp:812 (mtmd_image_preprocessor_dyn_size::preprocess)",
)
TABLE_FILTER = Difference(
    "position filter",
    "llama.cpp interpolates the position table bilinearly; the model bicubically",
    "Only the table's own size, usually 896x896, avoids it.",
    source="tools/mtmd/models/kimivl.cpp:13 (mtmd_graph_kimivl::build)",
)
TOKEN_LIMITS = Difference(
    "token limits",
    "llama.cpp allows an image 8 to 1024 tokens, whatever the processor says",
    "Set --image-min-tokens and --image-max-tokens.",
    source="tools/mtmd/mtmd-model.cpp:546 (load_hparams)",
)

KIMI_VL = Model(
    "Kimi-VL",
    ["KimiVLForConditionalGeneration"],
    ["kimi_vl"],
    ["moonshotai/Kimi-VL-A3B-Instruct"],
    differences=[TABLE_FILTER, LETTERBOXING, TOKEN_LIMITS, MARKERS],
    published_processor={"image_mean": (0.5, 0.5, 0.5), "image_std": (0.5, 0.5, 0.5), "pad_input": True},
)
KIMI_K25 = Model(
    "Kimi-K2.5",
    ["KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration"],
    ["kimi_k25"],
    ["moonshotai/Kimi-K2.5"],
    differences=[MARKERS, SIDE_LIMIT],
)
KIMI_K3 = Model(
    "Kimi-K3",
    ["KimiK31ForConditionalGeneration", "KimiK3ForConditionalGeneration"],
    ["kimi_k31", "kimi_k3"],
    ["moonshotai/Kimi-K3.1-Pro"],
    differences=[SIDE_LIMIT],
)
GLM5V = Model("GLM-5V", ["Glm5vForConditionalGeneration"], ["glm5v"], differences=[LETTERBOXING])
