"""LFM2-VL and LFM2.5-VL."""

from vlmconv.core.declaration import Difference, Model
from vlmconv.families.shared.differences import THUMBNAIL

TOKEN_LIMITS = Difference(
    "token limits",
    "llama.cpp gives a view 64 to 256 tokens",
    "Set --image-min-tokens and --image-max-tokens.",
    only_if="the processor has other limits",
    source="tools/mtmd/mtmd-model.cpp:463 (load_hparams)",
)

LFM2_VL = Model(
    "LFM2-VL",
    ["Lfm2VlForConditionalGeneration"],
    ["lfm2_vl", "lfm2-vl"],
    ["LiquidAI/LFM2-VL-450M", "LiquidAI/LFM2.5-VL-1.6B"],
    differences=[TOKEN_LIMITS, THUMBNAIL],
)
