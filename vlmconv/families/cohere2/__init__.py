"""Cohere2 Vision: Command A Vision and its successors."""

from vlmconv.core.declaration import Model

COHERE2_VISION = Model(
    "Cohere2 Vision",
    ["Cohere2VisionForConditionalGeneration"],
    ["cohere2_vision"],
    ["CohereLabs/command-a-vision-07-2025"],
    published_processor={"image_mean": (0.5, 0.5, 0.5), "image_std": (0.5, 0.5, 0.5)},
)
