"""Voxtral Mini and Small."""

from vlmconv.core.declaration import Affects, Difference, Model

MARKER_TOKENS = Difference(
    "marker rows",
    "llama.cpp puts [BEGIN_AUDIO] before each 30 s and a newline after; the processor writes [BEGIN_AUDIO] once",
    "Leave it out of the prompt.",
    Affects.PROMPT,
    only_if="the file has the default type, glma",
    encoder="audio",
    source="tools/mtmd/models/whisper-enc.cpp:139 (mtmd_graph_whisper_enc::build)",
)
AVERAGING = Difference(
    "averaged frames",
    "llama.cpp's own Voxtral graph averages pairs of frames, which the model does not",
    "The default file avoids it, if the checkpoint or --base has the text embeddings.",
    Affects.EVERY_INPUT,
    only_if="the file has the type voxtral",
    encoder="audio",
    severe="30 s give 187 tokens for the model's 375",
    source="tools/mtmd/mtmd-graph.cpp:323 (build_vit)",
)

VOXTRAL = Model(
    "Voxtral",
    ["VoxtralForConditionalGeneration"],
    ["voxtral"],
    ["mistralai/Voxtral-Mini-3B-2507", "mistralai/Voxtral-Small-24B-2507"],
    differences=[MARKER_TOKENS, AVERAGING],
)
