"""Granite 4.0 and 4.1 Vision."""

from vlmconv.core.declaration import Model

GRANITE4_VISION = Model(
    "Granite 4 Vision",
    ["Granite4VisionForConditionalGeneration"],
    ["granite4_vision"],
    ["ibm-granite/granite-vision-4.1-4b"],
)
