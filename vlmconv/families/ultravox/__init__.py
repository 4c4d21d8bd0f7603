"""Ultravox from v0.5 on, with its own Whisper encoder or the one that its config names."""

from vlmconv.core.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import SILENCE

LAST_ROW = Difference(
    "last row dropped",
    "llama.cpp drops the last, partial stack of frames in a full 30 s, usually 0.08 s; the model pads it",
    affects=Affects.RARE_INPUTS,
    encoder="audio",
    source="tools/mtmd/mtmd-graph.cpp:691 (build_stack)",
)

ULTRAVOX = Model(
    "Ultravox",
    ["UltravoxModel"],
    ["ultravox"],
    ["fixie-ai/ultravox-v0_5-llama-3_2-1b"],
    differences=[SILENCE, LAST_ROW],
)
