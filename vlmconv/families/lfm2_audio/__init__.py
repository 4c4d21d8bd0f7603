"""LFM2-Audio and LFM2.5-Audio, as far as they listen."""

from vlmconv.core.declaration import Model

LFM2_AUDIO = Model(
    "LFM2-Audio",
    ["Lfm2AudioForConditionalGeneration"],
    examples=["LiquidAI/LFM2-Audio-1.5B", "LiquidAI/LFM2.5-Audio-1.5B"],
)
