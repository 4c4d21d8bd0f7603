"""LFM3-VL, LFM3-Audio and LFM3-Omni, as far as they see and listen."""

from vlmconv.core.declaration import Difference, Model

TOKEN_LIMIT = Difference(
    "token limit",
    "llama.cpp gives an image at most 4096 tokens",
    "Raise --image-max-tokens.",
    only_if="the processor allows more",
    source="tools/mtmd/mtmd-model.cpp:744 (load_hparams)",
)

LFM3_VL = Model(
    "LFM3-VL", ["Lfm3VlForConditionalGeneration"], ["lfm3_vl"], ["LiquidAI/LFM3-VL-2B"], differences=[TOKEN_LIMIT]
)
LFM3_AUDIO = Model("LFM3-Audio", ["Lfm3AudioForConditionalGeneration"], ["lfm3_audio"], ["LiquidAI/LFM3-Audio-2B"])
LFM3_OMNI = Model(
    "LFM3-Omni",
    ["Lfm3OmniForConditionalGeneration"],
    ["lfm3_omni"],
    ["LiquidAI/LFM3-Omni-2B"],
    differences=[TOKEN_LIMIT],
)
