"""InternVL 2 to 3.5 and Intern-S1, in OpenGVLab's layout and in transformers'."""

from vlmconv.declaration import Difference, Model
from vlmconv.families.shared.differences import LETTERBOXING, THUMBNAIL

TILE_CHOICE = Difference(
    "tile choice",
    "llama.cpp picks InternVL's tile grid by pixel fit, the model's processor by aspect ratio",
    preprocess=True,
)
TILES_LETTERBOXED = LETTERBOXING.detailed(
    explanation="llama.cpp letterboxes an image on its tiles, where the model's processor stretches it",
)
LEAST_TILES = Difference(
    "least tiles",
    "llama.cpp would impose the processor's minimum of tiles on each side, so it is left at 1",
    only_if="that minimum is above 1",
    preprocess=True,
)

INTERNVL = Model(
    "InternVL",
    ["InternVLChatModel", "InternVLForConditionalGeneration", "InternS1ForConditionalGeneration", "InternVisionModel"],
    ["internvl_chat", "internvl", "interns1"],
    ["OpenGVLab/InternVL3-2B", "OpenGVLab/InternVL3_5-8B-HF", "internlm/Intern-S1-mini"],
    differences=[TILE_CHOICE, TILES_LETTERBOXED, LEAST_TILES, THUMBNAIL],
    published_processor={"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)},
)
