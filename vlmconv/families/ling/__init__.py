"""Ling 3 VL."""

from vlmconv.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import THIN_IMAGE

TEXT_POSITIONS = Difference(
    "text positions",
    "llama.cpp numbers an image's rows and columns from its corner and gives it as many positions as its longer side "
    "has tokens, but this text model numbers them from the middle and gives it one",
    affects=Affects.PROMPT,
)

LING3 = Model(
    "Ling 3 VL",
    ["BailingMoeV3VLForConditionalGeneration"],
    ["bailing_moe_v3_vl"],
    ["inclusionAI/Ling-3.0-flash-VL"],
    differences=[THIN_IMAGE, TEXT_POSITIONS],
)
