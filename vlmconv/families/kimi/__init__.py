"""Kimi-K2.5, in Moonshot's layout and in transformers'."""

from vlmconv.declaration import Affects, Difference, Model

MARKERS = Difference(
    "markers",
    "llama.cpp leaves out the `image<|media_content|>` that Kimi's chat template puts before an image",
    affects=Affects.PROMPT,
)
SIDE_LIMIT = Difference(
    "side limit",
    "llama.cpp allows 512 patches along a side",
    "Resize a long image as the processor does first.",
    only_if="the processor has another limit",
)

KIMI_K25 = Model(
    "Kimi-K2.5",
    ["KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration"],
    ["kimi_k25"],
    ["moonshotai/Kimi-K2.5"],
    differences=[MARKERS, SIDE_LIMIT],
)
