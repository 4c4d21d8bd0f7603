"""Gemma 3 and MedGemma."""

from vlmconv.declaration import Difference, Model
from vlmconv.families.shared.differences import LETTERBOXING

BLACK_BARS = LETTERBOXING.detailed(
    explanation="llama.cpp pads an image that is not square with black, but the model's processor stretches it"
)
PAN_AND_SCAN = Difference(
    "pan and scan",
    "this model's processor adds crops of a long image (pan and scan), but llama.cpp does not",
    "Crop the image yourself, and give llama.cpp each crop as an image.",
    only_if="do_pan_and_scan is true",
)

GEMMA3 = Model(
    "Gemma 3",
    ["Gemma3ForConditionalGeneration"],
    ["gemma3"],
    ["google/gemma-3-4b-it", "google/medgemma-27b-it"],
    differences=[BLACK_BARS, PAN_AND_SCAN],
)
