"""Dots3-Note, which takes images and sound."""

from vlmconv.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import LETTERBOXING, THIN_IMAGE

LAST_TOKEN = Difference(
    "last token",
    "llama.cpp drops a last token that would hold less than 10 ms of sound, and the model keeps it",
    "Cut 10 ms from the end of the sound.",
    Affects.RARE_INPUTS,
    encoder="audio",
)

DOTS3_NOTE = Model(
    "Dots3-Note",
    ["Dots3NoteForConditionalGeneration", "Dots3NoteForCausalLM"],
    ["dots3_note"],
    differences=[LETTERBOXING, THIN_IMAGE, LAST_TOKEN],
)
