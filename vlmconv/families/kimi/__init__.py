"""The models on MoonViT: Kimi-VL, Kimi-K2.5, Kimi-K3 and GLM-5V."""

from vlmconv.declaration import Affects, Difference, Model

MARKERS = Difference(
    "markers",
    "llama.cpp leaves out the `image<|media_content|>` that Kimi's chat template puts before an image",
    affects=Affects.PROMPT,
)
SIDE_LIMIT = Difference(
    "side limit",
    "llama.cpp allows 512 patches along a side",
    "Resize a long image as the processor does first.",
    only_if="the processor has another limit",
)
LETTERBOXING = Difference(
    "letterboxing",
    "llama.cpp scales an image to fit the nearest whole cells, where the model's processor only pads it",
    preprocess=True,
)
TABLE_FILTER = Difference(
    "position filter",
    "llama.cpp stretches the position table with a bilinear filter, and the model with a bicubic one",
    "Only an image of the table's own size, 896x896 in the published models, is free of it.",
)
TOKEN_LIMITS = Difference(
    "token limits",
    "llama.cpp allows an image 8 to 1024 tokens, whatever the model's processor says",
    "Run llama.cpp with --image-min-tokens and --image-max-tokens.",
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
