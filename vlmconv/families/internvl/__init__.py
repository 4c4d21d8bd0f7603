"""InternVL 2 to 3.5 and Intern-S1, in OpenGVLab's layout and in transformers'."""

from vlmconv.declaration import Difference, Model
from vlmconv.families.shared.differences import LETTERBOXING, THUMBNAIL

_WHOLE_TILES = "Resize the image to the size of one tile, or to a whole number of tiles, first."
TILE_CHOICE = Difference(
    "tile choice",
    "llama.cpp picks InternVL's tile grid by pixel fit, the model's processor by aspect ratio",
    _WHOLE_TILES,
)
TILES_LETTERBOXED = LETTERBOXING.detailed(
    explanation="llama.cpp letterboxes an image on its tiles, where the model's processor stretches it",
    cure=_WHOLE_TILES,
)
LEAST_TILES = Difference(
    "least tiles",
    "llama.cpp would impose the processor's minimum of tiles on each side, so it is left at 1",
    _WHOLE_TILES,
    only_if="that minimum is above 1",
)

INTERNVL = Model(
    "InternVL",
    ["InternVLChatModel", "InternVLForConditionalGeneration", "InternS1ForConditionalGeneration", "InternVisionModel"],
    ["internvl_chat", "internvl", "interns1"],
    ["OpenGVLab/InternVL3-2B", "OpenGVLab/InternVL3_5-8B-HF", "internlm/Intern-S1-mini"],
    differences=[TILE_CHOICE, TILES_LETTERBOXED, LEAST_TILES, THUMBNAIL],
    published_processor={"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)},
)
