"""Youtu-VL."""

from vlmconv.core.declaration import Difference, Model

#: The default of the processor's code, 36864 patches. No config states it.
MOST_TOKENS = 9216
TOKEN_LIMITS = Difference(
    "token limits",
    f"llama.cpp allows an image 62500 tokens; the processor {MOST_TOKENS}",
    f"Set --image-max-tokens {MOST_TOKENS}.",
    source="tools/mtmd/mtmd-model.cpp:891 (load_hparams)",
)

YOUTU_VL = Model(
    "Youtu-VL",
    ["YoutuVLForConditionalGeneration"],
    ["youtu_vl"],
    ["tencent/Youtu-VL-4B-Instruct"],
    differences=[TOKEN_LIMITS],
)
