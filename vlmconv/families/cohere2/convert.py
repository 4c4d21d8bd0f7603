"""Cohere2 Vision: Command A Vision and its successors."""

from collections.abc import Mapping

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Vision, text_width
from vlmconv.conversion.names import Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.families.cohere2 import COHERE2_VISION
from vlmconv.families.shared.towers.siglip import CLIP_PIXELS, SIGLIP_DEFAULTS, siglip_names
from vlmconv.mmproj.metadata import u32
from vlmconv.projectors.graphs.cohere2v import MOST_TILES

DEFAULTS = {"downsample_factor": 2}


@register(COHERE2_VISION)
class Cohere2Vision(Converter[Vision]):
    projector = "cohere2v"
    resample = 3
    square_input = True
    processor_defaults = CLIP_PIXELS | {"max_patches": 12}
    tower_defaults = SIGLIP_DEFAULTS
    names = siglip_names("vision_tower") | Names("multi_modal_projector", "mm", {"linear_1": "1", "linear_2": "2"})

    def hparams(self, config: Config) -> Vision:
        tower, processor = self.tower, self.processor
        tower.require("model_type", "siglip_vision_model")
        tiles = processor.switch("crop_to_patches", True)
        keys = {
            "projector.scale_factor": u32(config.with_defaults(DEFAULTS).integer("downsample_factor", minimum=2)),
            "preproc_max_tiles": u32(processor.integer("max_patches", maximum=MOST_TILES) if tiles else 1),
        }
        return Vision.from_config(tower, processor, output_width=text_width(config), keys=keys)

    def expected(self, config: Config) -> Mapping[str, bool]:
        return {"v.post_ln.weight": True, "v.post_ln.bias": True}
