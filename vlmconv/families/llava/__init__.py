"""LLaVA-1.5, LLaVA-NeXT, LLaVA-NeXT-Video and Video-LLaVA."""

from dataclasses import replace

from vlmconv.declaration import Affects, Difference, Model
from vlmconv.families.shared.differences import LETTERBOXING
from vlmconv.option import Option

CLASS_TOKEN = Difference(
    "class token",
    "llama.cpp misplaces CLIP's class token, so each patch of this plain file gets the position of the one before it",
    "Convert without --runtime plain, or with --exact-clip.",
    Affects.EVERY_INPUT,
    only_if="the tower is CLIP, with --runtime plain",
)
SHIFT = Difference(
    "class-token shift",
    "llama.cpp misplaces CLIP's class token. With its position row moved, each output is exact but one place early: "
    "the first patch is lost, and the class token comes last",
    "--exact-clip cures that too.",
    Affects.EVERY_INPUT,
    only_if="the tower is CLIP",
)
CROPPING = replace(
    LETTERBOXING,
    explanation="llama.cpp pads an image to a square; this model's processor crops or stretches it",
    only_if="the processor does not pad",
)
TILE_ORDER = Difference(
    "tile order",
    "llama.cpp gives LLaVA-NeXT's tiles whole and the overview last, and a small image no tiles; the model was trained "
    "on the overview first, then the tiles stitched, cut to the image and ended by newline rows",
    affects=Affects.EVERY_INPUT,
)
TILE_ROUNDING = Difference(
    "tile rounding",
    "llama.cpp rounds the size of some images within their tiles one pixel otherwise than the model's processor",
    "Resize the image to one of the grid pinpoints first.",
    Affects.RARE_INPUTS,
)
MARKERS = Difference(
    "markers",
    "this model expects <im_start> and <im_end> around an image; llama.cpp adds neither",
    "Write them yourself.",
    Affects.PROMPT,
    only_if="mm_use_im_start_end is true",
)
VIDEO_FRAMES = Difference(
    "video frames",
    "llama.cpp takes a video's frames as images; the model has a path of its own for them",
    "`--only video` writes that path for `vlmconv encode`.",
)

_CLIP = (CLASS_TOKEN, SHIFT)
_TILED = (*_CLIP, TILE_ORDER, TILE_ROUNDING)
_OPTIONS = {"exact_clip": Option("make LLaVA's CLIP tower exact with one more block")}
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
