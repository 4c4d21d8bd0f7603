"""LLaVA-1.5, LLaVA-NeXT, LLaVA-NeXT-Video and Video-LLaVA."""

from dataclasses import replace

from vlmconv.core.declaration import Affects, Difference, Model
from vlmconv.core.option import Option
from vlmconv.families.shared.differences import LETTERBOXING, PLAIN_LETTERBOXING

_CONCAT = "tools/mtmd/models/llava.cpp:36 (mtmd_graph_llava::build)"

CLASS_TOKEN = Difference(
    "class token",
    "llama.cpp misplaces CLIP's class token, so each patch gets the position embedding of the one before it",
    "Convert without --runtime plain.",
    Affects.EVERY_INPUT,
    only_if="the tower is CLIP, with --runtime plain",
    source=_CONCAT,
)
SHIFT = Difference(
    "class-token shift",
    "llama.cpp misplaces CLIP's class token, so each embedding comes one position early: the first patch is lost, and "
    "the class token comes last",
    "Convert without --no-exact-clip.",
    Affects.EVERY_INPUT,
    only_if="the tower is CLIP, with --no-exact-clip",
    source=_CONCAT,
)
CROPPING = replace(
    LETTERBOXING,
    explanation="llama.cpp pads an image to a square; this model's processor crops or stretches it",
    only_if="the processor crops, or stretches with --runtime plain",
    source=PLAIN_LETTERBOXING.source,
)
TILE_ORDER = Difference(
    "tile order",
    "llama.cpp gives LLaVA-NeXT's tiles whole and the overview last, and a small image no tiles; the model was trained "
    "on the overview first, then the tiles stitched, cut to the image and ended by newline embeddings",
    affects=Affects.EVERY_INPUT,
    severe="the embeddings come in another order, and for most images the number of tokens differs",
    source="tools/mtmd/mtmd-image.cpp:519 (mtmd_image_preprocessor_llava_uhd::preprocess)",
)
TILE_ROUNDING = Difference(
    "tile rounding",
    "llama.cpp rounds the size of some images within their tiles one pixel differently from the model's processor",
    "Resize the image to one of the grid pinpoints first.",
    Affects.RARE_INPUTS,
    source="tools/mtmd/mtmd-image.cpp:74 (img_tool::resize)",
)
MARKERS = Difference(
    "markers",
    "this model expects <im_start> and <im_end> around an image; llama.cpp adds neither",
    "Write them yourself.",
    Affects.PROMPT,
    only_if="mm_use_im_start_end is true",
    source="tools/mtmd/mtmd.cpp:1048 (init_vision)",
)
VIDEO_FRAMES = Difference(
    "video frames",
    "llama.cpp takes a video's frames as images; the model has a path of its own for them",
    "`--only video` writes that path for `vlmconv encode`.",
    source="tools/mtmd/mtmd.cpp:1048 (init_vision)",
)

_CLIP = (CLASS_TOKEN, SHIFT)
_TILED = (*_CLIP, TILE_ORDER, TILE_ROUNDING)
_OPTIONS = {"exact_clip": Option("add the two blocks that make LLaVA's CLIP tower exact in llama.cpp", default=True)}
#: LLaVA's own code saves the model of either generation under these names.
_ORIGINAL = ("LlavaLlamaForCausalLM", "LlavaMistralForCausalLM", "LlavaQwenForCausalLM", "LlavaMptForCausalLM")
_ORIGINAL_TYPES = ("llava", "llava_llama", "llava_mistral", "llava_qwen", "llava_mpt")

LLAVA = Model(
    "LLaVA",
    ["LlavaForConditionalGeneration", *_ORIGINAL],
    _ORIGINAL_TYPES,
    ["llava-hf/llava-1.5-7b-hf", "llava-hf/llava-interleave-qwen-0.5b-hf", "liuhaotian/llava-v1.5-7b"],
    differences=[*_CLIP, CROPPING, MARKERS],
    options=_OPTIONS,
)
LLAVA_NEXT = Model(
    "LLaVA-NeXT",
    ["LlavaNextForConditionalGeneration", *_ORIGINAL],
    ["llava_next", *_ORIGINAL_TYPES],
    ["llava-hf/llava-v1.6-mistral-7b-hf", "liuhaotian/llava-v1.6-mistral-7b"],
    differences=[*_TILED, MARKERS],
    options=_OPTIONS,
)
LLAVA_NEXT_VIDEO = Model(
    "LLaVA-NeXT-Video",
    ["LlavaNextVideoForConditionalGeneration"],
    ["llava_next_video"],
    ["llava-hf/LLaVA-NeXT-Video-7B-hf"],
    differences=[*_TILED, VIDEO_FRAMES],
    options=_OPTIONS,
)
VIDEO_LLAVA = Model(
    "Video-LLaVA",
    ["VideoLlavaForConditionalGeneration"],
    ["video_llava"],
    ["LanguageBind/Video-LLaVA-7B-hf"],
    differences=[*_CLIP, CROPPING, VIDEO_FRAMES],
    options=_OPTIONS,
)
