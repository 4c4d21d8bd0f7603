"""MiniMax-M3."""

from vlmconv.declaration import Difference, Model
from vlmconv.families.shared.differences import SIZE_ROUNDING, THIN_IMAGE

TOKEN_LIMITS = Difference(
    "token limits",
    "llama.cpp allows an image 8 to 576 tokens, whatever the model's processor says",
    "Run llama.cpp with --image-min-tokens and --image-max-tokens.",
)

MINIMAX_M3 = Model(
    "MiniMax-M3",
    ["MiniMaxM3SparseForConditionalGeneration", "MiniMaxM3VLForConditionalGeneration"],
    ["minimax_m3_vl"],
    ["MiniMaxAI/MiniMax-M3"],
    differences=[TOKEN_LIMITS, SIZE_ROUNDING, THIN_IMAGE],
)
