"""Inkling 2 and Inkling 2 Loop."""

from vlmconv.declaration import Affects, Difference, Model

TOKEN_LIMIT = Difference(
    "token limit",
    "llama.cpp shrinks an image of more than 4096 tokens, but the model's processor never resizes",
    "Run llama.cpp with a higher --image-max-tokens.",
    Affects.RARE_INPUTS,
)

INKLING2 = Model(
    "Inkling 2",
    ["Inkling2ForConditionalGeneration", "Inkling2LoopForConditionalGeneration"],
    ["inkling2", "inkling2_loop"],
    differences=[TOKEN_LIMIT],
)
