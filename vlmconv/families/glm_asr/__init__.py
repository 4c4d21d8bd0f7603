"""GLM-ASR."""

from vlmconv.core.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import CHUNK_BORDERS, SILENCE

NO_ROTATION = Difference(
    "no rotary positions",
    "llama.cpp adds a position table, where the model applies RoPE",
    "The default file avoids it.",
    Affects.EVERY_INPUT,
    only_if="converted with --runtime plain or legacy",
    encoder="audio",
    severe="the embeddings' relative error is about 1",
    source="tools/mtmd/models/whisper-enc.cpp:44 (mtmd_graph_whisper_enc::build)",
)
MARKER_TOKENS = Difference(
    "marker rows",
    "llama.cpp itself adds <|begin_of_audio|> and <|end_of_audio|>, and repeats them every 30 s",
    "Leave both out of the prompt.",
    Affects.PROMPT,
    encoder="audio",
    source="tools/mtmd/models/whisper-enc.cpp:139 (mtmd_graph_whisper_enc::build)",
)
PADDING_TOKENS = SILENCE.detailed(
    explanation="llama.cpp pads audio with silence to a multiple of 30 s, and keeps those tokens; the model drops them",
    cure="The other embeddings are exact.",
)

GLM_ASR = Model(
    "GLM-ASR",
    ["GlmAsrForConditionalGeneration", "GlmasrModel"],
    ["glmasr"],
    ["zai-org/GLM-ASR-Nano-2512"],
    differences=[NO_ROTATION, MARKER_TOKENS, PADDING_TOKENS, CHUNK_BORDERS],
)
