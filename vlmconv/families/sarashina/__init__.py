"""Sarashina2-Vision."""

from vlmconv.declaration import Affects, Difference, Model

FINAL_NORM = Difference(
    "final norm",
    "llama.cpp has no graph with the LayerNorm that this model applies to the merger's rows, so they go without it",
    affects=Affects.EVERY_INPUT,
)
RESIZE_FILTER = Difference(
    "resize filter",
    "llama.cpp resizes with antialiasing, and the model's processor without",
    "Use an image of whole cells, within the pixel limits.",
)
MARKERS = Difference(
    "markers",
    "llama.cpp puts Qwen's <|vision_start|> and <|vision_end|> around an image, and not this model's own tokens",
    affects=Affects.PROMPT,
)

SARASHINA2 = Model(
    "Sarashina2-Vision",
    ["Sarashina2VisionForCausalLM"],
    ["sarashina2_vision"],
    ["sbintuitions/sarashina2.2-vision-3b"],
    differences=[FINAL_NORM, RESIZE_FILTER, MARKERS],
)
