"""Phi-4-reasoning-vision. Phi-4-multimodal is another model."""

from vlmconv.declaration import Difference, Model
from vlmconv.families.shared.differences import LETTERBOXING

SMALL_IMAGE = Difference(
    "small image",
    "llama.cpp enlarges a small image to at least min_num_patches, and the model's processor to at most as many",
    "Use a larger image.",
)

PHI4_VISION = Model(
    "Phi-4 vision",
    ["Phi4ForCausalLMV"],
    ["phi4-siglip"],
    ["microsoft/Phi-4-reasoning-vision-15B"],
    differences=[LETTERBOXING, SMALL_IMAGE],
)
