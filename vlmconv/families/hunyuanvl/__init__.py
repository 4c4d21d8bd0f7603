"""HunYuan-VL, the architecture of HunyuanOCR."""

from vlmconv.declaration import Affects, Difference, Model

LANCZOS = Difference(
    "resize filter",
    "llama.cpp resizes HunYuan-VL's images with the Lanczos filter, where transformers uses bicubic",
    preprocess=True,
)
TABLE_STRETCH = Difference(
    "table stretch",
    "llama.cpp samples the position table as vLLM does, a little apart from transformers",
    affects=Affects.EVERY_INPUT,
)
POSITION_SAMPLING = Difference(
    "position sampling",
    "PyTorch copies a position table whose length stays the same, but llama.cpp resamples it",
    "Avoid a side of exactly max_image_size.",
    Affects.RARE_INPUTS,
)

HUNYUAN_VL = Model(
    "HunYuan-VL",
    ["HunYuanVLForConditionalGeneration"],
    ["hunyuan_vl"],
    ["tencent/HunyuanOCR"],
    differences=[LANCZOS, TABLE_STRETCH, POSITION_SAMPLING],
)
