"""LLaVA-1.5, LLaVA-NeXT, and the image paths of LLaVA-NeXT-Video and Video-LLaVA, in transformers' layout."""

from collections.abc import Iterable, Mapping
from functools import cached_property

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import GELUS, Vision, text_width
from vlmconv.conversion.names import Drop, Names
from vlmconv.conversion.rewrites.pinpoints import stretch_to_one_view
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.llava import CROPPING, LLAVA, LLAVA_NEXT, LLAVA_NEXT_VIDEO, VIDEO_LLAVA
from vlmconv.families.llava.convert_class_token import mend_class_token
from vlmconv.families.llava.convert_tower import TOWER_TYPES, LlavaTower, add_zero_biases
from vlmconv.mmproj.metadata import Value, i32s

DEFAULTS = {"vision_feature_layer": -2, "vision_feature_select_strategy": "default"}
#: Heights and widths.
PINPOINTS = ((336, 672), (672, 336), (672, 672), (1008, 336), (336, 1008))

PROJECTOR = Names("multi_modal_projector", "mm", {"linear_1": "0", "linear_2": "2"})
#: What only the stitching of tiles and the video paths use.
UNUSED = Names("", "", {"image_newline": Drop(), "vision_resampler": Drop(), "video_tower": Drop()})


def is_original(config: Config) -> bool:
    """The layout of LLaVA's own code shares `model_type` with transformers', but only names its tower."""
    return config.has("mm_vision_tower", "mm_hidden_size")


def pinpoints(config: Config, default: object = None) -> list[tuple[int, ...]]:
    """The pairs of `image_grid_pinpoints`, as stored."""
    key = "image_grid_pinpoints"
    pairs = config.get(key)
    if pairs is None and default is not None:
        pairs = config.default(key, default)
    if isinstance(pairs, list | tuple) and pairs and all(map(_is_size, pairs)):
        return [tuple(pair) for pair in pairs]
    config.refuse(key, "it must be a list of pairs of sizes in pixels")
    return []


def _is_size(pair: object) -> bool:
    return isinstance(pair, list | tuple) and len(pair) == 2 and all(type(n) is int and 0 < n < 2**31 for n in pair)


@register(LLAVA)
class Llava(Converter[Vision]):
    projector = "mlp"
    resample = 3
    square_input = True
    names = PROJECTOR
    #: The first part of the names of the tower's tensors.
    root = "vision_tower"

    @classmethod
    def accepts(cls, config: Config) -> bool:
        tower_type = config.get("vision_config.model_type")
        known = tower_type is None or tower_type in list(TOWER_TYPES)
        return config.has("vision_config") and known and not is_original(config)

    @cached_property
    def features(self) -> LlavaTower:
        return LlavaTower.select(self.tower, self.config.with_defaults(DEFAULTS), "vision_feature_layer")

    def choose_names(self, config: Config) -> Names:
        return UNUSED | self.features.names(self.root) | PROJECTOR

    def options_taken(self) -> Iterable[str]:
        return super().options_taken() if self.features.is_clip else ()

    def hparams(self, config: Config) -> Vision:
        config.require("projector_hidden_act", *GELUS)
        config.with_defaults(DEFAULTS).require(
            "vision_feature_select_strategy",
            "default" if self.features.is_clip else "full",
            why="llama.cpp gives one token for each patch: it drops CLIP's class token, and nothing of SigLIP's",
        )
        return self.vision(text_width(config))

    def vision(self, output_width: int | None) -> Vision:
        return self.features.hparams(self.processor, self.tiling(self.config), output_width=output_width)

    @cached_property
    def pads(self) -> bool:
        pads = self.processor.switch("do_pad", False)
        return pads and self.processor.get("image_processor_type") == "LlavaImageProcessor"

    @property
    def stretches(self) -> bool:
        """A size with a height stretches. A bare number or none does so only in SigLIP's processor."""
        is_siglip = str(self.processor.get("image_processor_type")).startswith("Siglip")
        return self.processor.has("size.height") or (is_siglip and not self.processor.has("size.shortest_edge"))

    def tiling(self, config: Config) -> dict[str, Value]:
        """The keys that make the runtime cut an image into tiles."""
        return {}

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        tensors["mm.0.weight"] = self.features.in_runtime_order(tensors["mm.0.weight"], hparams.width)
        if not self.config.switch("multimodal_projector_bias", True):
            add_zero_biases(tensors, "mm.0", "mm.2")

    def expected(self, config: Config) -> Mapping[str, bool]:
        return self.features.expected()

    def rewrite(self, tensors: dict[str, Tensor], metadata: dict[str, Value], hparams: Vision) -> None:
        if self.features.is_clip:
            mend_class_token(self, tensors, metadata, hparams)
        if self.pads or "image_grid_pinpoints" in hparams.keys:
            return
        if not (self.stretches and stretch_to_one_view(self, metadata)):
            self.warn_of(CROPPING)


@register(LLAVA_NEXT)
class LlavaNext(Llava):
    def tiling(self, config: Config) -> dict[str, Value]:
        return {"image_grid_pinpoints": i32s(side for pair in pinpoints(config, PINPOINTS) for side in pair[::-1])}


@register(LLAVA_NEXT_VIDEO)
class LlavaNextVideo(LlavaNext):
    pass


@register(VIDEO_LLAVA)
class VideoLlava(Llava):
    root = "image_tower"
