"""MiniCPM-V 2.5 to 4.5 and MiniCPM-o: the models with a resampler."""

from vlmconv.core.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import EXTRA_SLICE, LETTERBOXING, SIZE_ROUNDING

SLICE_CHOICE = Difference(
    "slice choice",
    "llama.cpp decides on slicing by an image's sides, and stretches a small one to a square; the processor "
    "goes by area, and keeps the aspect ratio",
    "Use a square image, or one larger than a slice.",
    source="tools/mtmd/mtmd-image.cpp:540 (get_slice_instructions)",
)
SLICES_LETTERBOXED = LETTERBOXING.detailed(explanation="llama.cpp pads slices; the processor stretches the image")
POSITION_ROUNDING = Difference(
    "position rounding",
    "at a few sizes, such as 25 patches a side, llama.cpp lacks a rounding error in the model's position buckets",
    SIZE_ROUNDING.cure,
    Affects.RARE_INPUTS,
    source="tools/mtmd/mtmd-subcontext.cpp:987 (mtmd_subcontext::encode)",
)
_DIFFERENCES = (SLICE_CHOICE, SLICES_LETTERBOXED, SIZE_ROUNDING, POSITION_ROUNDING, EXTRA_SLICE)

MINICPM_V = Model(
    "MiniCPM-V",
    ["MiniCPMV"],
    ["minicpmv"],
    ["openbmb/MiniCPM-Llama3-V-2_5", "openbmb/MiniCPM-V-2_6", "openbmb/MiniCPM-V-4", "openbmb/MiniCPM-V-4_5"],
    differences=_DIFFERENCES,
)
MINICPM_O = Model(
    "MiniCPM-o",
    ["MiniCPMO"],
    ["minicpmo"],
    ["openbmb/MiniCPM-o-2_6", "openbmb/MiniCPM-o-4_5"],
    differences=_DIFFERENCES,
)
