"""PaddleOCR-VL."""

from vlmconv.declaration import Difference, Model
from vlmconv.families.shared.differences import LETTERBOXING, THIN_IMAGE

POSITION_SMOOTHING = Difference(
    "position smoothing",
    "llama.cpp smooths the position table for a side shorter than the tower's image_size, and the model does not",
    "Pad the image so that each side has at least that many pixels.",
)

PADDLEOCR_VL = Model(
    "PaddleOCR-VL",
    ["PaddleOCRVLForConditionalGeneration", "PaddleOCRVisionModel"],
    ["paddleocr_vl"],
    ["PaddlePaddle/PaddleOCR-VL"],
    differences=[LETTERBOXING, POSITION_SMOOTHING, THIN_IMAGE],
    published_processor={"image_mean": (0.5, 0.5, 0.5), "image_std": (0.5, 0.5, 0.5)},
)
