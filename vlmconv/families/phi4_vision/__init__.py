"""Phi-4-reasoning-vision. Phi-4-multimodal is another model."""

from vlmconv.core.declaration import Difference, Model
from vlmconv.families.shared.differences import LETTERBOXING

SMALL_IMAGE = Difference(
    "small image",
    "llama.cpp enlarges a small image to at least min_num_patches; the processor to at most that",
    "Use a larger image.",
    source="tools/mtmd/mtmd-image.cpp:156 (calc_size_preserved_ratio)",
)

PHI4_VISION = Model(
    "Phi-4 vision",
    ["Phi4ForCausalLMV"],
    ["phi4-siglip"],
    ["microsoft/Phi-4-reasoning-vision-15B"],
    differences=[LETTERBOXING, SMALL_IMAGE],
)
