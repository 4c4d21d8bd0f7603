"""InternVL 2 to 3.5 and Intern-S1, in OpenGVLab's layout and in transformers'."""

from dataclasses import replace

from vlmconv.core.declaration import Difference, Model
from vlmconv.families.shared.differences import LETTERBOXING
from vlmconv.families.shared.differences import THUMBNAIL as ANY_THUMBNAIL

_TILED = "the processor allows several tiles"

TILE_CHOICE = Difference(
    "tile choice",
    "llama.cpp picks InternVL's tile grid by pixel fit, the model's processor by aspect ratio",
    only_if=_TILED,
    preprocess=True,
    source="tools/mtmd/mtmd-image.cpp:692 (mtmd_image_preprocessor_llava_uhd::select_best_resolution)",
)
TILES_LETTERBOXED = replace(
    LETTERBOXING,
    explanation="llama.cpp letterboxes an image on its tiles, where the model's processor stretches it",
    only_if=_TILED,
    source="tools/mtmd/mtmd-image.cpp:650 (mtmd_image_preprocessor_llava_uhd::slice_image)",
)
LEAST_TILES = Difference(
    "least tiles",
    "llama.cpp would impose the processor's minimum of tiles on each side, so it is left at 1",
    only_if="that minimum is above 1",
    preprocess=True,
    source="tools/mtmd/mtmd-model.cpp:4594 (set_internvl_dhr_res_candidates)",
)
THUMBNAIL = replace(
    ANY_THUMBNAIL, source="tools/mtmd/mtmd-image.cpp:1398 (mtmd_image_preprocessor_internvl::preprocess)"
)
ONE_TILE = Difference(
    "one tile",
    "llama.cpp adds a thumbnail to the one tile of a large image, which doubles its tokens",
    "Convert without --runtime plain, or reshape the image.",
    only_if="the processor allows one tile, with --runtime plain",
    preprocess=True,
    source=THUMBNAIL.source,
)

INTERNVL = Model(
    "InternVL",
    ["InternVLChatModel", "InternVLForConditionalGeneration", "InternS1ForConditionalGeneration", "InternVisionModel"],
    ["internvl_chat", "internvl", "interns1"],
    ["OpenGVLab/InternVL3-2B", "OpenGVLab/InternVL3_5-8B-HF", "internlm/Intern-S1-mini"],
    differences=[TILE_CHOICE, TILES_LETTERBOXED, LEAST_TILES, THUMBNAIL, ONE_TILE],
    published_processor={"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)},
)
