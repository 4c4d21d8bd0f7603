"""DeepSeek-V4 and V4.1, where they take images."""

from vlmconv.declaration import Difference, Model

MARGINS = Difference(
    "margins",
    "where the two margins around an image cannot be equal, llama.cpp may put it one pixel from the model's place",
    preprocess=True,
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
