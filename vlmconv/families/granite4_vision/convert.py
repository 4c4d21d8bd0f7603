"""Granite 4 Vision."""

import re
from functools import cached_property
from typing import NamedTuple

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import GELUS, Vision, blocks_up_to, depth, text_width
from vlmconv.conversion.names import Bare, Drop, Names, Table
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.families.granite4_vision import GRANITE4_VISION
from vlmconv.families.shared.towers.qformer import QFORMER_LAYER
from vlmconv.families.shared.towers.siglip import CLIP_PIXELS, SIGLIP_DEFAULTS, siglip_names
from vlmconv.projectors.graphs.granite4_vision import OFFSETS, QUERY_SIDE, WINDOW_SIDE

_PROJECTOR: Table = {
    "norm": "norm", "query": Bare("query"), "image_positions": Bare("img_pos"), "out_linear": "linear",
    "qformer.layernorm": "post_norm",
    **{f"qformer.encoder.layer.0.{name}": rule for name, rule in QFORMER_LAYER.items()},
}  # fmt: skip


class Projector(NamedTuple):
    #: The text model's block that gets its embeddings.
    text_block: int
    module: str
    #: How many of the tower's blocks come before it.
    blocks: int
    #: Which patch of each 2x2 its queries start from; -1 for their mean.
    offset: int


def _pairs(config: Config, key: str) -> list[tuple[int, int]]:
    pairs = config.get(key)
    if isinstance(pairs, list) and all(isinstance(p, list) and list(map(type, p)) == [int, int] for p in pairs):
        return [(first, second) for first, second in pairs]
    config.refuse(key, "must be a list of pairs of whole numbers")
    config.reading.incomplete = True
    return []


@register(GRANITE4_VISION)
class Granite4Vision(Converter[Vision]):
    projector = "granite4_vision"
    resample = 3
    square_input = True
    tower_defaults = SIGLIP_DEFAULTS
    processor_defaults = CLIP_PIXELS

    @cached_property
    def projectors(self) -> list[Projector]:
        """In the order of the text model's blocks, which is how llama.cpp's text model splits an embedding."""
        config, stored = self.config, depth(self.tower, "num_hidden_layers")
        projectors = [
            Projector(
                text, f"layerwise_projectors.{index}", blocks_up_to(config, "deepstack_layer_map", layer, stored), -1
            )
            for index, (layer, text) in enumerate(_pairs(config, "deepstack_layer_map"))
        ]
        blocks = blocks_up_to(config, "spatial_vision_layer", config.index("spatial_vision_layer", default=-1), stored)
        for index, text in enumerate(config.integers("spatial_target_layers", default=(12, 15, 18, 21))):
            projectors.append(Projector(text, f"spatial_projectors.{index}", blocks, index))
        targets = sorted(projector.text_block for projector in projectors)
        if targets[:1] != [0] or len(set(targets)) < len(targets):
            config.refuse(
                "deepstack_layer_map", "llama.cpp needs a projector for text block 0, and one at most for each"
            )
        return sorted(projectors)

    def choose_names(self, config: Config) -> Names:
        names = siglip_names("vision_tower") | Names("", "v", {"image_newline": Bare("image_newline")})
        names |= Names("vision_tower.post_layernorm", "", {"weight": Drop(), "bias": Drop()})
        for index, projector in enumerate(self.projectors):
            names |= Names(projector.module, f"v.proj_blk.{index}", _PROJECTOR)
        return names

    def hparams(self, config: Config) -> Vision:
        tower = self.tower
        tower.with_defaults({"model_type": "clip_vision_model"}).require("model_type", "siglip_vision_model")
        tower.require("layer_norm_eps", 1e-6, why="llama.cpp takes it for the projectors too, which have 1e-06")
        config = config.with_defaults({"vision_feature_select_strategy": "default"})
        config.require("vision_feature_select_strategy", "full")
        config.require("use_spatial_sampling", True)
        config.require("qformer_config.layer_norm_eps", 1e-12)
        config.require("qformer_config.hidden_act", *GELUS)
        canvases = _pairs(config, "image_grid_pinpoints")
        self.processor.require("image_grid_pinpoints", list(map(list, canvases)), why="the model's config has others")
        if not (rate := re.fullmatch(r"(\d{1,4})/(\d{1,4})", config.text("downsample_rate"))):
            config.refuse("downsample_rate", 'must be a fraction such as "4/8"')
        query, window = map(int, rate.groups() if rate else "12")
        return Vision.from_config(
            tower,
            self.processor,
            blocks=max((projector.blocks for projector in self.projectors), default=1),
            stored_blocks=depth(tower, "num_hidden_layers"),
            output_width=text_width(config),
            keys={
                QUERY_SIDE: query,
                WINDOW_SIDE: window,
                OFFSETS: [projector.offset for projector in self.projectors],
                "feature_layer": [projector.blocks - 1 for projector in self.projectors],
                "image_grid_pinpoints": [side for height, width in canvases for side in (width, height)],
            },
        )
