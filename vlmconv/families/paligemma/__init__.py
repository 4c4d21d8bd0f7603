"""PaliGemma 1 and 2, and ColPali."""

from vlmconv.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import LETTERBOXING

PREFIX = Difference(
    "bidirectional prefix",
    "PaliGemma reads image and prompt as one bidirectional prefix, which llama.cpp's stock programs cannot do",
    "Decode both in one non-causal batch through libllama.",
    Affects.PROMPT,
)
GREY_BARS = LETTERBOXING.detailed(
    explanation="llama.cpp pads an image that is not square with grey, but the model's processor stretches it"
)

PALIGEMMA = Model(
    "PaliGemma",
    ["PaliGemmaForConditionalGeneration", "ColPaliForRetrieval"],
    ["paligemma", "colpali"],
    ["google/paligemma-3b-pt-224", "google/paligemma2-3b-mix-448", "vidore/colpali-v1.2-hf"],
    differences=[PREFIX, GREY_BARS],
)
