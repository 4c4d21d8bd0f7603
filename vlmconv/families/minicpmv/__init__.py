"""MiniCPM-V 2.5 to 4.5 and MiniCPM-o: the models with a resampler."""

from vlmconv.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import EXTRA_SLICE, LETTERBOXING, SIZE_ROUNDING

SLICE_CHOICE = Difference(
    "slice choice",
    "llama.cpp slices an image if a side exceeds the slice size, and else stretches it to a square; MiniCPM's "
    "processor goes by the area, and keeps the proportions",
    "Use an image with more pixels than one slice, or a square one.",
)
SLICES_LETTERBOXED = LETTERBOXING.detailed(
    explanation="llama.cpp letterboxes slices, where MiniCPM's processor stretches the image",
)
POSITION_ROUNDING = Difference(
    "position rounding",
    "for views of a few sizes, such as 25 or 50 patches a side, a rounding error in the model's own code gives some "
    "patches the position of their neighbour, which llama.cpp does not",
    SIZE_ROUNDING.cure,
    Affects.RARE_INPUTS,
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
