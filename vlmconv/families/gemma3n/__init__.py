"""Gemma 3n."""

from vlmconv.core.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import LETTERBOXING

NO_AUDIO = Difference(
    "no sound",
    "llama.cpp cannot run the audio encoder, so the file holds only the vision tower",
    affects=Affects.PROMPT,
    only_if="the checkpoint has one",
    source="tools/mtmd/mtmd-model.cpp:4636 (mtmd_model_load)",
)

GEMMA3N = Model(
    "Gemma 3n",
    ["Gemma3nForConditionalGeneration"],
    ["gemma3n"],
    ["google/gemma-3n-E2B-it", "google/gemma-3n-E4B-it"],
    differences=[LETTERBOXING, NO_AUDIO],
)
