"""Voxtral Mini and Small."""

from vlmconv.declaration import Affects, Difference, Model

MARKER_ROWS = Difference(
    "marker rows",
    "llama.cpp adds a newline after each 30 s of sound, and repeats [BEGIN_AUDIO] before each; Voxtral's processor "
    "writes [BEGIN_AUDIO] once",
    "Leave [BEGIN_AUDIO] out of the prompt.",
    Affects.EVERY_INPUT,
    only_if="the file has the default type, glma",
    encoder="audio",
)
AVERAGING = Difference(
    "averaged frames",
    "llama.cpp's own Voxtral graph averages each pair of frames, which the model does not, so the text model gets half "
    "as many audio tokens as in training",
    "`vlmconv convert` avoids that graph, given the whole checkpoint and no --runtime plain.",
    Affects.EVERY_INPUT,
    only_if="the file has the type voxtral",
    encoder="audio",
)

VOXTRAL = Model(
    "Voxtral",
    ["VoxtralForConditionalGeneration"],
    ["voxtral"],
    ["mistralai/Voxtral-Mini-3B-2507", "mistralai/Voxtral-Small-24B-2507"],
    differences=[MARKER_ROWS, AVERAGING],
)
