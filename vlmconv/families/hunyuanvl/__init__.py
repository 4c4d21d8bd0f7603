"""HunYuan-VL, the architecture of HunyuanOCR."""

from vlmconv.core.declaration import Affects, Difference, Model

LANCZOS = Difference(
    "resize filter",
    "llama.cpp resizes with Lanczos; transformers with bicubic",
    preprocess=True,
    source="tools/mtmd/mtmd-model.cpp:1257 (load_hparams)",
)
TABLE_STRETCH = Difference(
    "table stretch",
    "llama.cpp interpolates the position table as vLLM does, slightly unlike transformers",
    affects=Affects.EVERY_INPUT,
    source="tools/mtmd/mtmd-subcontext.cpp:2137 (mtmd_subcontext::encode)",
)
POSITION_SAMPLING = Difference(
    "position sampling",
    "llama.cpp interpolates the position table even at its own size",
    "Avoid a side of exactly max_image_size.",
    Affects.RARE_INPUTS,
    source="tools/mtmd/mtmd-subcontext.cpp:2137 (mtmd_subcontext::encode)",
)

HUNYUAN_VL = Model(
    "HunYuan-VL",
    ["HunYuanVLForConditionalGeneration"],
    ["hunyuan_vl"],
    ["tencent/HunyuanOCR"],
    differences=[LANCZOS, TABLE_STRETCH, POSITION_SAMPLING],
)
