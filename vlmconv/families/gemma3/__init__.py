"""Gemma 3 and MedGemma."""

from vlmconv.core.declaration import Difference, Model
from vlmconv.families.shared.differences import LETTERBOXING

BLACK_BARS = LETTERBOXING.detailed(explanation="llama.cpp pads an image to a square; the processor stretches it")
PAN_AND_SCAN = Difference(
    "pan and scan",
    "llama.cpp adds no crops of a long image",
    "Pass each crop as an image.",
    only_if="do_pan_and_scan is true",
    source="tools/mtmd/mtmd.cpp:1193 (init_vision)",
)

GEMMA3 = Model(
    "Gemma 3",
    ["Gemma3ForConditionalGeneration"],
    ["gemma3"],
    ["google/gemma-3-4b-it", "google/medgemma-27b-it"],
    differences=[BLACK_BARS, PAN_AND_SCAN],
)
