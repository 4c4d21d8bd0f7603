"""DeepSeek-OCR, Unlimited-OCR and DeepSeek-OCR 2: SAM, and a second encoder after it."""

from vlmconv.core.declaration import Difference, Model

TILE_POSITIONS = Difference(
    "tile positions",
    "for tiles, llama.cpp resizes CLIP's position table along the wrong axes, and SAM's without antialiasing",
    "An image no larger than a tile avoids it.",
    only_if="converted with --runtime plain, or the encoder is not CLIP-L",
    source="tools/mtmd/models/deepseekocr.cpp:335 (mtmd_graph_deepseekocr::build)",
)
SAM_POSITIONS = Difference(
    "tile positions",
    "for tiles, llama.cpp shrinks SAM's position table without antialiasing",
    "The default file avoids it.",
    only_if="converted with --runtime plain",
    source="tools/mtmd/models/deepseekocr.cpp:143 (build_sam)",
)
ODD_MARGIN = Difference(
    "odd margin",
    "llama.cpp shifts an overview with an odd margin by one pixel",
    "It can be lessened for images no larger than a tile.",
    preprocess=True,
    source="tools/mtmd/mtmd-image.cpp:85 (img_tool::resize)",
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
    differences=(SAM_POSITIONS, ODD_MARGIN),
)
