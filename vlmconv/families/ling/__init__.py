"""Ling 3 VL."""

from vlmconv.core.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import THIN_IMAGE

TEXT_POSITIONS = Difference(
    "text positions",
    "llama.cpp counts an image's M-RoPE positions from its corner and advances by its longer side; the model "
    "counts from its centre and advances by one",
    affects=Affects.PROMPT,
    source="tools/mtmd/mtmd.cpp:5089 (mtmd_image_tokens_get_decoder_pos)",
)

LING3 = Model(
    "Ling 3 VL",
    ["BailingMoeV3VLForConditionalGeneration"],
    ["bailing_moe_v3_vl"],
    ["inclusionAI/Ling-3.0-flash-VL"],
    differences=[THIN_IMAGE, TEXT_POSITIONS],
)
