"""MERaLiON-2."""

from vlmconv.core.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import CHUNK_BORDERS

LOUDNESS = Difference(
    "loudness",
    "llama.cpp does not normalize each 30 s of audio to mean 0 and variance 1",
    "Normalize it yourself, and save a float WAV file.",
    encoder="audio",
    source="tools/mtmd/mtmd.cpp:1481 (init_audio)",
)
STACK_NORM = Difference(
    "norm of stacks",
    "llama.cpp normalizes stacked frames together; the model each frame",
    "The default file avoids it.",
    Affects.EVERY_INPUT,
    only_if="converted with --runtime plain",
    encoder="audio",
    source="tools/mtmd/models/whisper-enc.cpp:113 (mtmd_graph_whisper_enc::build)",
)

MERALION = Model(
    "MERaLiON-2",
    ["MERaLiON2ForConditionalGeneration"],
    ["meralion2"],
    ["MERaLiON/MERaLiON-2-3B", "MERaLiON/MERaLiON-2-10B"],
    differences=[LOUDNESS, CHUNK_BORDERS, STACK_NORM],
)
