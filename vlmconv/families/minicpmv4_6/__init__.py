"""MiniCPM-V 4.6 and 4.7 and MiniCPM-OCR, which have two mergers in place of the resampler."""

from vlmconv.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import EXTRA_SLICE, SIZE_ROUNDING

COARSER_SIZES = Difference(
    "view size",
    "in 4x mode llama.cpp makes a view's sides multiples of 4 patches; the model's processor, of 2",
    "Use a square image no larger than one slice.",
    only_if="the mode is 4x, in 4.7 or with another --runtime",
)
IMAGE_NUMBERS = Difference(
    "image numbers",
    "this model's processor does not number images, but llama.cpp always does",
    affects=Affects.PROMPT,
    only_if="use_image_id is false",
)
SMALL_VIEWS = Difference(
    "small views",
    "llama.cpp enlarges every small image or slice to the size of a slice, and this model's processor does not",
    only_if="small_image_upsize is not always",
)
_DIFFERENCES = (SIZE_ROUNDING, EXTRA_SLICE, COARSER_SIZES, IMAGE_NUMBERS)

MINICPM_V46 = Model(
    "MiniCPM-V 4.6",
    ["MiniCPMV4_6ForConditionalGeneration"],
    ["minicpmv4_6"],
    ["openbmb/MiniCPM-V-4.6"],
    differences=_DIFFERENCES,
)
MINICPM_V47 = Model(
    "MiniCPM-V 4.7",
    ["MiniCPMV4_7ForConditionalGeneration"],
    ["minicpmv4_7"],
    ["openbmb/MiniCPM-V-4.7"],
    differences=_DIFFERENCES,
)
MINICPM_OCR = Model(
    "MiniCPM-OCR",
    ["MiniCPMOcrForConditionalGeneration"],
    ["minicpm_ocr"],
    ["openbmb/MiniCPM-OCR-1.0"],
    differences=(SIZE_ROUNDING, EXTRA_SLICE, SMALL_VIEWS, IMAGE_NUMBERS),
)
