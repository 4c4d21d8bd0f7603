"""Gemma 4, EmbeddingGemma 2 and Gemma 4 Unified."""

from vlmconv.core.declaration import Affects, Difference, Model

IMAGE_SIZE = Difference(
    "image size",
    "llama.cpp keeps an image's size within 70 to 1120 tokens; the processor scales it to max_soft_tokens",
    preprocess=True,
    source="tools/mtmd/mtmd-model.cpp:644 (load_hparams)",
)
MEL_FLOOR = Difference(
    "mel floor",
    "llama.cpp clamps mel values at 0.001; the processor adds 0.001",
    "Louder audio lessens it.",
    Affects.EVERY_INPUT,
    encoder="audio",
    source="tools/mtmd/mtmd-audio.cpp:1682 (mtmd_audio_preprocessor_gemma4a::initialize)",
)
LONG_AUDIO = Difference(
    "long sound",
    "llama.cpp encodes audio beyond 30 s; the processor drops it",
    "Split it into clips of 30 s.",
    Affects.RARE_INPUTS,
    encoder="audio",
    source="tools/mtmd/mtmd-audio.cpp:1701 (mtmd_audio_preprocessor_gemma4a::process)",
)

GEMMA4 = Model(
    "Gemma 4",
    ["Gemma4ForConditionalGeneration", "EmbeddingGemma2Model"],
    ["gemma4", "embedding_gemma2"],
    ["google/gemma-4-E2B-it", "google/gemma-4-31B-it"],
    differences=[IMAGE_SIZE, MEL_FLOOR, LONG_AUDIO],
)
GEMMA4_UNIFIED = Model(
    "Gemma 4 Unified",
    ["Gemma4UnifiedForConditionalGeneration"],
    ["gemma4_unified"],
    ["google/gemma-4-12B-it"],
    differences=[IMAGE_SIZE],
)
