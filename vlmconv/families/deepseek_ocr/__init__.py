"""DeepSeek-OCR, Unlimited-OCR and DeepSeek-OCR 2: SAM, and a second encoder after it."""

from vlmconv.declaration import Difference, Model

TILE_POSITIONS = Difference(
    "tile positions",
    "for tiles, llama.cpp resizes the position tables differently from the model, so only the overview's embeddings "
    "are exact",
    "An image no larger than a tile gets no tiles.",
)
ODD_MARGIN = Difference(
    "odd margin",
    "where the overview's margin is odd, llama.cpp places the image one pixel later than transformers does",
    "In an image no larger than a tile it can be lessened.",
    preprocess=True,
)
_BOTH = (TILE_POSITIONS, ODD_MARGIN)

DEEPSEEK_OCR = Model(
    "DeepSeek-OCR", ["DeepseekOCRForCausalLM"], ["DeepseekOCR"], ["deepseek-ai/DeepSeek-OCR"], differences=_BOTH
)
UNLIMITED_OCR = Model(
    "Unlimited-OCR",
    ["UnlimitedOCRForCausalLM", "UnlimitedOcrForConditionalGeneration"],
    ["unlimited-ocr", "unlimited_ocr"],
    ["baidu/Unlimited-OCR"],
    differences=_BOTH,
)
DEEPSEEK_OCR2 = Model(
    "DeepSeek-OCR 2",
    ["DeepseekOCR2ForCausalLM", "DeepseekOcr2ForConditionalGeneration"],
    ["deepseek_ocr2", "DeepseekOCR2"],
    ["deepseek-ai/DeepSeek-OCR-2"],
    differences=_BOTH,
)
