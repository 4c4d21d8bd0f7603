"""Pixtral and Mistral 3, in transformers' layout and in Mistral's own, and LightOnOCR, which has their tower."""

from vlmconv.core.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import LETTERBOXING

BLACK_BARS = LETTERBOXING.detailed(explanation="llama.cpp pads an image to whole tokens; the processor stretches it")
MARKERS = Difference(
    "markers",
    "llama.cpp adds <|im_start|> and <|im_end|> around an image",
    affects=Affects.PROMPT,
    source="tools/mtmd/mtmd.cpp:1298 (init_vision)",
)

PIXTRAL = Model(
    "Pixtral",
    ["LlavaForConditionalGeneration", "Mistral3ForConditionalGeneration", "Mistral3Model"],
    ["llava", "mistral3"],
    ["mistral-community/pixtral-12b", "mistralai/Mistral-Small-3.1-24B-Instruct-2503", "mistralai/Pixtral-12B-2409"],
    # Mistral's params.json names no architecture.
    detects=lambda config: "dim" in config and isinstance(config.get("vision_encoder"), dict),
)
LIGHTON_OCR = Model(
    "LightOnOCR",
    ["LightOnOCRForConditionalGeneration", "LightOnOcrForConditionalGeneration"],
    ["lighton_ocr"],
    ["lightonai/LightOnOCR-2-1B"],
    differences=[BLACK_BARS, MARKERS],
)
