"""Inkling 2 and Inkling 2 Loop."""

from vlmconv.core.declaration import Affects, Difference, Model

TOKEN_LIMIT = Difference(
    "token limit",
    "llama.cpp shrinks an image of over 4096 tokens; the processor never resizes",
    "Raise --image-max-tokens.",
    Affects.RARE_INPUTS,
    source="tools/mtmd/mtmd-model.cpp:834 (load_hparams)",
)

INKLING2 = Model(
    "Inkling 2",
    ["Inkling2ForConditionalGeneration", "Inkling2LoopForConditionalGeneration"],
    ["inkling2", "inkling2_loop"],
    differences=[TOKEN_LIMIT],
)
