"""Gemma 3n."""

from vlmconv.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import LETTERBOXING

NO_SOUND = Difference(
    "no sound",
    "llama.cpp cannot run Gemma 3n's sound encoder, so the file holds only the vision tower",
    affects=Affects.PROMPT,
    only_if="the checkpoint has one",
)

GEMMA3N = Model(
    "Gemma 3n",
    ["Gemma3nForConditionalGeneration"],
    ["gemma3n"],
    ["google/gemma-3n-E2B-it", "google/gemma-3n-E4B-it"],
    differences=[LETTERBOXING, NO_SOUND],
)
