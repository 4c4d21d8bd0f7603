"""MiniCPM-V 4.6 and 4.7 and MiniCPM-OCR, which have two mergers in place of the resampler."""

from vlmconv.core.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import EXTRA_SLICE, SIZE_ROUNDING

COARSER_SIZES = Difference(
    "view size",
    "llama.cpp rounds a view's sides to 4 patches; the processor to 2",
    "Use a square image no larger than a slice.",
    only_if="the mode is 4x, in 4.7 or with another --runtime",
    source="tools/mtmd/mtmd-image.h:217 (get_slice_align)",
)
IMAGE_NUMBERS = Difference(
    "image numbers",
    "llama.cpp always numbers images",
    affects=Affects.PROMPT,
    only_if="use_image_id is false",
    source="tools/mtmd/mtmd.cpp:1999 (add_media)",
)
SMALL_VIEWS = Difference(
    "small views",
    "llama.cpp enlarges every small view to the slice size",
    only_if="small_image_upsize is not always",
    source="tools/mtmd/mtmd-image.cpp:1049 (get_slice_instructions)",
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
