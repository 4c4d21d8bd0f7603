"""Sarashina2-Vision."""

from vlmconv.core.declaration import Affects, Difference, Model

FINAL_NORM = Difference(
    "final norm",
    "llama.cpp omits the LayerNorm after the merger",
    affects=Affects.EVERY_INPUT,
    severe="the embeddings' relative error is about 0.4",
    source="tools/mtmd/models/qwen2vl.cpp:146 (mtmd_graph_qwen2vl::build)",
)
RESIZE_FILTER = Difference(
    "resize filter",
    "llama.cpp resizes with antialiasing; the processor without",
    "Use a size that needs no resizing.",
    source="tools/mtmd/mtmd-model.cpp:662 (load_hparams)",
)
MARKERS = Difference(
    "markers",
    "llama.cpp writes <|vision_start|> and <|vision_end|>, not this model's own tokens",
    affects=Affects.PROMPT,
    source="tools/mtmd/mtmd.cpp:1129 (init_vision)",
)

SARASHINA2 = Model(
    "Sarashina2-Vision",
    ["Sarashina2VisionForCausalLM"],
    ["sarashina2_vision"],
    ["sbintuitions/sarashina2.2-vision-3b"],
    differences=[FINAL_NORM, RESIZE_FILTER, MARKERS],
)
