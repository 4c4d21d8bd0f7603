"""PaddleOCR-VL."""

from vlmconv.core.declaration import Difference, Model
from vlmconv.families.shared.differences import LETTERBOXING, THIN_IMAGE

POSITION_SMOOTHING = Difference(
    "position smoothing",
    "llama.cpp antialiases the position table for a side below the tower's image_size",
    "Pad each side to that size.",
    source="tools/mtmd/models/paddleocr.cpp:23 (mtmd_graph_paddleocr::build)",
)

PADDLEOCR_VL = Model(
    "PaddleOCR-VL",
    ["PaddleOCRVLForConditionalGeneration", "PaddleOCRVisionModel"],
    ["paddleocr_vl"],
    ["PaddlePaddle/PaddleOCR-VL"],
    differences=[LETTERBOXING, POSITION_SMOOTHING, THIN_IMAGE],
    published_processor={"image_mean": (0.5, 0.5, 0.5), "image_std": (0.5, 0.5, 0.5)},
)
