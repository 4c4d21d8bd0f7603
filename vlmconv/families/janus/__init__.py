"""The understanding side of Janus and Janus-Pro, in DeepSeek's layout and in transformers'."""

from vlmconv.core.declaration import Affects, Difference, Model

PADDING = Difference(
    "padding",
    "llama.cpp rounds the shorter side up and pads with grey; the processor rounds it and pads with its mean colour",
    preprocess=True,
    source="tools/mtmd/mtmd-image.cpp:74 (img_tool::resize)",
)
MARKERS = Difference(
    "markers",
    "llama.cpp omits <begin_of_image> and <end_of_image>",
    "Write them around the image.",
    Affects.PROMPT,
    source="tools/mtmd/mtmd.cpp:1053 (init_vision)",
)

JANUS = Model(
    "Janus-Pro",
    ["JanusForConditionalGeneration", "MultiModalityCausalLM"],
    ["janus", "multi_modality"],
    ["deepseek-ai/Janus-Pro-7B", "deepseek-community/Janus-Pro-1B"],
    differences=[PADDING, MARKERS],
    published_processor={"image_mean": (0.5, 0.5, 0.5), "image_std": (0.5, 0.5, 0.5)},
)
