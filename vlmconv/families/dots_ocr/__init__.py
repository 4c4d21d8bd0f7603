"""dots.ocr and dots.mocr."""

from vlmconv.core.declaration import Model
from vlmconv.families.shared.differences import THIN_IMAGE

DOTS_OCR = Model(
    "dots.ocr",
    ["DotsOCRForCausalLM"],
    ["dots_ocr"],
    ["rednote-hilab/dots.ocr"],
    differences=[THIN_IMAGE],
    published_processor={"size.longest_edge": 11_289_600},
)
