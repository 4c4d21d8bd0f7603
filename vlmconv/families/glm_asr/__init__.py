"""GLM-ASR."""

from vlmconv.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import CHUNK_BORDERS, SILENCE

NO_ROTATION = Difference(
    "no rotary positions",
    "llama.cpp adds Whisper's table of positions, where the model rotates queries and keys, so no row is the model's",
    affects=Affects.EVERY_INPUT,
    encoder="audio",
)
MARKER_ROWS = Difference(
    "marker rows",
    "llama.cpp puts the rows of <|begin_of_audio|> and <|end_of_audio|> around each 30 s of sound; the model has them "
    "once",
    "Leave both out of the prompt.",
    Affects.EVERY_INPUT,
    encoder="audio",
)
PADDING_ROWS = SILENCE.detailed(
    explanation="llama.cpp pads every sound with silence to a multiple of 30 s and passes its tokens on; the model "
    "pads alike, but drops those tokens"
)

GLM_ASR = Model(
    "GLM-ASR",
    ["GlmAsrForConditionalGeneration", "GlmasrModel"],
    ["glmasr"],
    ["zai-org/GLM-ASR-Nano-2512"],
    differences=[NO_ROTATION, MARKER_ROWS, PADDING_ROWS, CHUNK_BORDERS],
)
