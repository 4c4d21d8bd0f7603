"""SmolVLM, SmolVLM2 and Idefics3."""

from vlmconv.declaration import Affects, Difference, Model

ALWAYS_TILES = Difference(
    "tile choice",
    "this model's processor does not split images, but llama.cpp always does",
    affects=Affects.EVERY_INPUT,
    only_if="do_image_splitting is false",
)

SMOLVLM = Model(
    "SmolVLM",
    ["SmolVLMForConditionalGeneration", "Idefics3ForConditionalGeneration"],
    ["smolvlm", "idefics3"],
    ["HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM2-2.2B-Instruct"],
    differences=[ALWAYS_TILES],
)
