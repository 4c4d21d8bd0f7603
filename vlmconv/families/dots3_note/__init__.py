"""Dots3-Note, which takes images and audio."""

from vlmconv.core.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import LETTERBOXING, THIN_IMAGE

LAST_TOKEN = Difference(
    "last token",
    "llama.cpp drops a last token that holds under 10 ms of audio",
    "Cut 10 ms from the end.",
    Affects.RARE_INPUTS,
    encoder="audio",
    source="tools/mtmd/mtmd-audio.cpp:726 (mtmd_audio_preprocessor_dots3note::process)",
)

DOTS3_NOTE = Model(
    "Dots3-Note",
    ["Dots3NoteForConditionalGeneration", "Dots3NoteForCausalLM"],
    ["dots3_note"],
    differences=[LETTERBOXING, THIN_IMAGE, LAST_TOKEN],
)
