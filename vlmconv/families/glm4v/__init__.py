"""GLM-4.1V to 4.6V, dense and MoE, GLM-OCR and GLM-5 Next."""

from vlmconv.core.declaration import Difference, Model
from vlmconv.families.shared.differences import FRAME_PAIRS, LETTERBOXING, THIN_IMAGE

TOKEN_LIMITS = Difference(
    "token limits",
    "llama.cpp allows an image 8 to 4096 tokens, whatever the processor says",
    "Set --image-min-tokens and --image-max-tokens.",
    source="tools/mtmd/mtmd-model.cpp:910 (load_hparams)",
)
_DIFFERENCES = (LETTERBOXING, TOKEN_LIMITS, THIN_IMAGE, FRAME_PAIRS)
_PUBLISHED = {"size.longest_edge": 9_633_792}

GLM4V = Model(
    "GLM-4V",
    ["Glm4vForConditionalGeneration", "Glm4vMoeForConditionalGeneration", "Glm46VForConditionalGeneration"],
    ["glm4v", "glm4v_moe", "glm46v"],
    ["zai-org/GLM-4.1V-9B-Thinking", "zai-org/GLM-4.5V"],
    differences=_DIFFERENCES,
    published_processor=_PUBLISHED,
)
GLM_OCR = Model(
    "GLM-OCR",
    ["GlmOcrForConditionalGeneration"],
    ["glm_ocr"],
    ["zai-org/GLM-OCR"],
    differences=_DIFFERENCES,
    published_processor=_PUBLISHED,
)
GLM5_NEXT = Model(
    "GLM-5 Next",
    ["Glm5NextForConditionalGeneration"],
    ["glm5_next"],
    ["zai-org/GLM-5.3-Flash"],
    differences=[FRAME_PAIRS],
)
