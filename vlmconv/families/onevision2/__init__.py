"""LLaVA-OneVision 2, and Mage-VL where it is saved under that name."""

from vlmconv.core.declaration import Model
from vlmconv.families.shared.differences import THIN_IMAGE

ONEVISION2 = Model(
    "LLaVA-OneVision 2",
    ["LlavaOnevision2ForConditionalGeneration"],
    ["llava_onevision2"],
    ["lmms-lab-encoder/LLaVA-OneVision-2-8B-Instruct", "microsoft/Mage-VL-Cowork"],
    differences=[THIN_IMAGE],
)
