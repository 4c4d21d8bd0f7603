"""The video paths of Video-LLaVA and LLaVA-NeXT-Video, for `--only video`."""

from collections.abc import Mapping
from functools import cached_property

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Vision, text_width
from vlmconv.conversion.names import Drop, Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.llava import LLAVA_NEXT_VIDEO, VIDEO_LLAVA
from vlmconv.families.llava.convert import DEFAULTS, PROJECTOR, Llava
from vlmconv.families.llava.convert_tower import LlavaTower
from vlmconv.families.shared.towers.pytorch import activation_name, fixed, tower_keys
from vlmconv.mmproj.metadata import Value, string, u32
from vlmconv.projectors.graphs.llava_video import POOL_MODE, POOL_MODES, POOL_SIZE, PROJECTOR_ACTIVATION, SHORTER_SIDE

VIDEO_DEFAULTS = {**DEFAULTS, "projector_hidden_act": "gelu", "spatial_pool_mode": "average", "spatial_pool_stride": 2}

_IMAGES_ONLY = Names("", "", {"image_tower": Drop(), "image_newline": Drop()})


@register(VIDEO_LLAVA)
class VideoLlavaVideo(Converter[Vision]):
    projector = "video_llava"
    encoder = "video"
    on_request = True
    processor_defaults = {"resample": 3, "size.shortest_edge": 224, "crop_size": 224}
    names = PROJECTOR
    #: The first part of the names of the tower's tensors.
    root = "video_tower"

    @classmethod
    def accepts(cls, config: Config) -> bool:
        return Llava.accepts(config)

    @cached_property
    def features(self) -> LlavaTower:
        return LlavaTower.select(self.tower, self.config.with_defaults(VIDEO_DEFAULTS), "vision_feature_layer")

    def choose_names(self, config: Config) -> Names:
        return self.names | _IMAGES_ONLY | self.features.names(self.root)

    def options_taken(self) -> tuple[()]:
        return ()

    def hparams(self, config: Config) -> Vision:
        config = config.with_defaults(VIDEO_DEFAULTS)
        keys = {
            **tower_keys(self.features.config, self.processor),
            PROJECTOR_ACTIVATION: string(activation_name(config, "projector_hidden_act")),
            SHORTER_SIDE: u32(self._shorter_side(self.features.config.side("image_size"))),
            **self.pooling(config),
        }
        return self.features.hparams(self.processor, keys, activation=None, output_width=text_width(config))

    def pooling(self, config: Config) -> dict[str, Value]:
        return {}

    def _shorter_side(self, frame: int) -> int:
        processor, why = self.processor, f"the tower takes frames of {frame}x{frame} pixels"
        fixed(processor, "do_resize", True)
        crops = processor.switch("do_center_crop", True)
        if crops and processor.side("crop_size") != frame:
            processor.refuse("crop_size", why)
        if processor.has("size.height"):
            if processor.side("size") != frame:
                processor.refuse("size", why)
            return 0
        if not crops:
            processor.refuse("do_center_crop", why)
        if processor.has("size.longest_edge"):
            processor.refuse("size.longest_edge", "vlmconv's encoder sizes a frame by its shorter side alone")
        return processor.integer("size.shortest_edge", "size", minimum=frame)

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        tensors["mm.0.weight"] = self.features.in_runtime_order(tensors["mm.0.weight"], hparams.width)

    def expected(self, config: Config) -> Mapping[str, bool]:
        biased = config.switch("multimodal_projector_bias", True)
        return {**self.features.expected(), "mm.0.bias": biased, "mm.2.bias": biased}


@register(LLAVA_NEXT_VIDEO)
class LlavaNextVideoVideo(VideoLlavaVideo):
    projector = "llava_next_video"
    names = PROJECTOR | Names("vision_resampler", "mm", {"pool": "pool"})
    root = "vision_tower"

    def pooling(self, config: Config) -> dict[str, Value]:
        strategy = "default" if self.features.is_clip else "full"
        config.require("vision_feature_select_strategy", strategy, why="pooling needs exactly one token for each patch")
        fixed(config, "spatial_pool_mode", *POOL_MODES)
        mode = config.text("spatial_pool_mode")
        if mode == "conv" and len(self.features.layers) > 1:
            config.refuse("vision_feature_layer", "the pooling convolution reads one layer")
        return {POOL_MODE: string(mode), POOL_SIZE: u32(config.integer("spatial_pool_stride"))}
