"""MERaLiON-2."""

from vlmconv.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import CHUNK_BORDERS

LOUDNESS = Difference(
    "loudness",
    "the model's processor scales each 30 s of sound to a mean of 0 and a variance of 1, and llama.cpp does not",
    "Scale the sound so yourself, and save it as a WAV file of floats.",
    encoder="audio",
)
STACK_NORM = Difference(
    "norm of stacks",
    "llama.cpp normalizes each stack of frames as a whole, where the model normalizes each frame",
    "`vlmconv convert` makes up for it, unless given --runtime plain.",
    Affects.EVERY_INPUT,
    only_if="the file lacks the workaround",
    encoder="audio",
)

MERALION = Model(
    "MERaLiON-2",
    ["MERaLiON2ForConditionalGeneration"],
    ["meralion2"],
    ["MERaLiON/MERaLiON-2-3B", "MERaLiON/MERaLiON-2-10B"],
    differences=[LOUDNESS, CHUNK_BORDERS, STACK_NORM],
)
