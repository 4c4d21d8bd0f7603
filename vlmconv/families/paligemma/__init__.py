"""PaliGemma 1 and 2, and ColPali."""

from vlmconv.core.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import PLAIN_LETTERBOXING

PREFIX = Difference(
    "bidirectional prefix",
    "PaliGemma reads image and prompt as one bidirectional prefix, which llama.cpp's stock programs cannot do",
    "Decode both in one non-causal batch through libllama.",
    Affects.PROMPT,
    source="tools/mtmd/mtmd.cpp:4660 (mtmd_decode_use_non_causal)",
)

PALIGEMMA = Model(
    "PaliGemma",
    ["PaliGemmaForConditionalGeneration", "ColPaliForRetrieval"],
    ["paligemma", "colpali"],
    ["google/paligemma-3b-pt-224", "google/paligemma2-3b-mix-448", "vidore/colpali-v1.2-hf"],
    differences=[PREFIX, PLAIN_LETTERBOXING],
)
