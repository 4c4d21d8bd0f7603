"""Ultravox from v0.5 on, with its own Whisper encoder or the one that its config names."""

from vlmconv.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import SILENCE

LAST_ROW = Difference(
    "last row dropped",
    "the model pads the last frames of each 30 s to a whole stack, but llama.cpp leaves them out, which loses 0.08 s "
    "with stacks of 8",
    affects=Affects.EVERY_INPUT,
    encoder="audio",
)

ULTRAVOX = Model(
    "Ultravox",
    ["UltravoxModel"],
    ["ultravox"],
    ["fixie-ai/ultravox-v0_5-llama-3_2-1b"],
    differences=[SILENCE, LAST_ROW],
)
