"""Youtu-VL."""

from vlmconv.declaration import Difference, Model

#: The default of the processor's code, 36864 patches. No config states it.
MOST_TOKENS = 9216
TOKEN_LIMITS = Difference(
    "token limits",
    f"llama.cpp allows an image 62500 tokens, and the model's processor {MOST_TOKENS}",
    f"Run llama.cpp with --image-max-tokens {MOST_TOKENS}.",
)

YOUTU_VL = Model(
    "Youtu-VL",
    ["YoutuVLForConditionalGeneration"],
    ["youtu_vl"],
    ["tencent/Youtu-VL-4B-Instruct"],
    differences=[TOKEN_LIMITS],
)
