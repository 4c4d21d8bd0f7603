"""LLaVA-1.5, LLaVA-NeXT, and the image paths of LLaVA-NeXT-Video and Video-LLaVA, in transformers' layout."""

from collections.abc import Mapping

from vlmconv.config import Config
from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import GELUS, Vision, text_width
from vlmconv.conversion.names import Drop, Names
from vlmconv.conversion.registry import register
from vlmconv.families.llava.convert_class_token import mend_class_token
from vlmconv.families.llava.convert_tower import TOWER_TYPES, LlavaTower, add_zero_biases
from vlmconv.mmproj.metadata import Value, i32s
from vlmconv.tensor import Tensor

DEFAULTS = {"vision_feature_layer": -2, "vision_feature_select_strategy": "default"}
#: Heights and widths.
PINPOINTS = ((336, 672), (672, 336), (672, 672), (1008, 336), (336, 1008))

PROJECTOR = Names("multi_modal_projector", "mm", {"linear_1": "0", "linear_2": "2"})
#: What only the stitching of tiles and the video paths use.
UNUSED = Names("", "", {"image_newline": Drop(), "vision_resampler": Drop(), "video_tower": Drop()})

CROPPING = "llama.cpp pads an image to a square; this model's processor crops or stretches it"
TILING = (
    "llama.cpp gives LLaVA-NeXT's tiles whole and the overview last, and a small image no tiles; the model was trained "
    "on the overview first, then the tiles stitched, cut to the image and ended by newline rows"
)


def is_original(config: Config) -> bool:
    """The layout of LLaVA's own code shares `model_type` with transformers', but only names its tower."""
    return config.has("mm_vision_tower", "mm_hidden_size")


def pinpoints(config: Config, default: object = None) -> list[tuple[int, ...]]:
    """The pairs of `image_grid_pinpoints`, as stored."""
    key = "image_grid_pinpoints"
    pairs = config.get(key)
    if pairs is None and default is not None:
        config.reading.findings.note(f"{config.document.file}: {key} is absent; took this family's default")
        pairs = default
    if isinstance(pairs, list | tuple) and pairs and all(map(_is_size, pairs)):
        return [tuple(pair) for pair in pairs]
    config.refuse(key, "it must be a list of pairs of sizes in pixels")
    return []


def _is_size(pair: object) -> bool:
    return isinstance(pair, list | tuple) and len(pair) == 2 and all(type(n) is int and 0 < n < 2**31 for n in pair)


@register(
    "LlavaForConditionalGeneration",
    model_types=["llava"],
    examples=["llava-hf/llava-1.5-7b-hf", "llava-hf/llava-interleave-qwen-0.5b-hf"],
)
class Llava(Converter[Vision]):
    family = "LLaVA"
    projector = "mlp"
    resample = 3
    names = PROJECTOR  # `prepare` adds the tower.
    differences: tuple[str, ...] = (CROPPING,)
    #: The first part of the names of the tower's tensors.
    root = "vision_tower"

    @classmethod
    def accepts(cls, config: Config) -> bool:
        tower_type = config.get("vision_config.model_type")
        known = tower_type is None or tower_type in list(TOWER_TYPES)
        return config.has("vision_config") and known and not is_original(config)

    def prepare(self, config: Config) -> None:
        config = config.with_defaults(DEFAULTS)
        self.tower = LlavaTower.select(config.section("vision_config"), config, "vision_feature_layer")
        self.names = UNUSED | self.tower.names(self.root) | PROJECTOR
        self.projector_bias = config.get("multimodal_projector_bias") is not False

    def hparams(self, config: Config) -> Vision:
        config.require("projector_hidden_act", *GELUS)
        config.with_defaults(DEFAULTS).require(
            "vision_feature_select_strategy",
            "default" if self.tower.is_clip else "full",
            why="llama.cpp gives one row for each patch: it drops CLIP's class token, and nothing of SigLIP's",
        )
        if self.processor.get("do_pad") is True and self.processor.get("image_processor_type") == "LlavaImageProcessor":
            self.differences = tuple(line for line in self.differences if line != CROPPING)
        return self.tower.hparams(self.processor, self.tiling(config), output_width=text_width(config))

    def tiling(self, config: Config) -> dict[str, Value]:
        """The keys that make the runtime cut an image into tiles."""
        return {}

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        tensors["mm.0.weight"] = self.tower.in_runtime_order(tensors["mm.0.weight"], hparams.width)
        if not self.projector_bias:
            add_zero_biases(tensors, "mm.0", "mm.2")

    def expected(self, config: Config) -> Mapping[str, bool]:
        return self.tower.expected()

    def rewrite(self, tensors: dict[str, Tensor], metadata: dict[str, Value], hparams: Vision) -> None:
        if self.tower.is_clip:
            mend_class_token(self, tensors, metadata, hparams)


@register(
    "LlavaNextForConditionalGeneration", model_types=["llava_next"], examples=["llava-hf/llava-v1.6-mistral-7b-hf"]
)
class LlavaNext(Llava):
    family = "LLaVA-NeXT"
    differences: tuple[str, ...] = (TILING,)

    def tiling(self, config: Config) -> dict[str, Value]:
        return {"image_grid_pinpoints": i32s(side for pair in pinpoints(config, PINPOINTS) for side in pair[::-1])}


@register(
    "LlavaNextVideoForConditionalGeneration",
    model_types=["llava_next_video"],
    examples=["llava-hf/LLaVA-NeXT-Video-7B-hf"],
)
class LlavaNextVideo(LlavaNext):
    family = "LLaVA-NeXT-Video"
    differences = (TILING, "llama.cpp takes a video's frames as images; the model pools each frame's features")


@register(
    "VideoLlavaForConditionalGeneration", model_types=["video_llava"], examples=["LanguageBind/Video-LLaVA-7B-hf"]
)
class VideoLlava(Llava):
    family = "Video-LLaVA"
    differences = (CROPPING, "llama.cpp takes a video's frames as images; the model has a second tower for them")
    root = "image_tower"
