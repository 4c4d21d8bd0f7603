"""Llama 3.2 Vision."""

from vlmconv.core.declaration import Model

MLLAMA = Model(
    "Llama 3.2 Vision",
    ["MllamaForConditionalGeneration"],
    ["mllama"],
    ["meta-llama/Llama-3.2-11B-Vision-Instruct"],
    published_processor={
        "image_mean": (0.48145466, 0.4578275, 0.40821073),
        "image_std": (0.26862954, 0.26130258, 0.27577711),
    },
)
