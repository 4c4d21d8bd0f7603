"""SmolVLM, SmolVLM2 and Idefics3."""

from vlmconv.core.declaration import Affects, Difference, Model

ALWAYS_TILES = Difference(
    "tile choice",
    "this model's processor gives an image one view, but llama.cpp always cuts tiles and adds that view to them",
    affects=Affects.EVERY_INPUT,
    only_if="do_image_splitting is false, or size.longest_edge is at most one tile",
    severe="every image gets at least twice the model's tokens",
    source="tools/mtmd/mtmd-image.cpp:1264 (mtmd_image_preprocessor_idefics3::preprocess)",
)

SMOLVLM = Model(
    "SmolVLM",
    ["SmolVLMForConditionalGeneration", "Idefics3ForConditionalGeneration"],
    ["smolvlm", "idefics3"],
    ["HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM2-2.2B-Instruct"],
    differences=[ALWAYS_TILES],
)
