"""Gemma 4, EmbeddingGemma 2 and Gemma 4 Unified."""

from vlmconv.declaration import Affects, Difference, Model

IMAGE_SIZE = Difference(
    "image size",
    "llama.cpp keeps an image's size between 70 and 1120 tokens, but the model's processor scales every image to its "
    "max_soft_tokens",
    preprocess=True,
)
MEL_FLOOR = Difference(
    "mel floor",
    "llama.cpp raises mel values to a floor of 0.001, but the model's processor adds 0.001 to them, so quiet sound "
    "gets other embeddings",
    "Louder sound lessens it.",
    Affects.EVERY_INPUT,
    encoder="audio",
)
LONG_SOUND = Difference(
    "long sound",
    "the model's processor drops what follows 30 s, but llama.cpp encodes it too",
    "Cut the sound into pieces of at most 30 s.",
    Affects.RARE_INPUTS,
    encoder="audio",
)

GEMMA4 = Model(
    "Gemma 4",
    ["Gemma4ForConditionalGeneration", "EmbeddingGemma2Model"],
    ["gemma4", "embedding_gemma2"],
    ["google/gemma-4-E2B-it", "google/gemma-4-31B-it"],
    differences=[IMAGE_SIZE, MEL_FLOOR, LONG_SOUND],
)
GEMMA4_UNIFIED = Model(
    "Gemma 4 Unified",
    ["Gemma4UnifiedForConditionalGeneration"],
    ["gemma4_unified"],
    ["google/gemma-4-12B-it"],
    differences=[IMAGE_SIZE],
)
