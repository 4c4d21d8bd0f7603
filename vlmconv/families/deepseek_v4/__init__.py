"""DeepSeek-V4 and V4.1, where they take images."""

from vlmconv.core.declaration import Difference, Model

MARGINS = Difference(
    "margins",
    "llama.cpp may shift an image with unequal margins by one pixel",
    preprocess=True,
    source="tools/mtmd/mtmd-image.cpp:85 (img_tool::resize)",
)

DEEPSEEK_V4 = Model(
    "DeepSeek-V4",
    ["DeepseekV4ForCausalLM"],
    ["deepseek_v4"],
    ["deepseek-ai/DeepSeek-V4-Flash-Vision-Exp"],
    differences=[MARGINS],
)
DEEPSEEK_V41 = Model(
    "DeepSeek-V4.1", ["DeepseekV41ForCausalLM"], ["deepseek_v41"], ["deepseek-ai/DeepSeek-V4.1-Flash-1017"]
)
