"""MiniMax-M3."""

from dataclasses import replace

from vlmconv.core.declaration import Difference, Model
from vlmconv.families.shared.differences import SIZE_ROUNDING, THIN_IMAGE

TOKEN_LIMITS = Difference(
    "token limits",
    "llama.cpp allows an image 8 to 576 tokens, whatever the processor says",
    "Set --image-min-tokens and --image-max-tokens.",
    source="tools/mtmd/mtmd-model.cpp:758 (load_hparams)",
)
_ROUNDING = replace(SIZE_ROUNDING, source="tools/mtmd/mtmd-image.cpp:133 (calc_size_preserved_ratio)")

MINIMAX_M3 = Model(
    "MiniMax-M3",
    ["MiniMaxM3SparseForConditionalGeneration", "MiniMaxM3VLForConditionalGeneration"],
    ["minimax_m3_vl"],
    ["MiniMaxAI/MiniMax-M3"],
    differences=[TOKEN_LIMITS, _ROUNDING, THIN_IMAGE],
)
