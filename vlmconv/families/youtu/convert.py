"""Youtu-VL: SigLIP 2's blocks with rotary positions and windows, and Qwen2.5-VL's merger."""

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Vision, text_width
from vlmconv.conversion.names import Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.families.shared.towers.qwen import NOMINAL_SIZE
from vlmconv.families.shared.towers.siglip import SIGLIP_DEFAULTS, SIGLIP_PIXELS, siglip_names
from vlmconv.families.youtu import YOUTU_VL


@register(YOUTU_VL)
class YoutuVL(Converter[Vision]):
    projector = "youtuvl"
    layouts = "Tencent"
    has_reference = False
    resample = 2
    tower_defaults = SIGLIP_DEFAULTS
    processor_defaults = SIGLIP_PIXELS
    names = siglip_names("siglip2") | Names("merger", "mm", {"ln_q": "input_norm", "mlp.0": "0", "mlp.2": "2"})

    def hparams(self, config: Config) -> Vision:
        tower = self.tower
        tower.require("spatial_merge_size", 2)
        full = tower.integers("fullatt_block_indexes")
        if not full:
            tower.refuse("fullatt_block_indexes", "llama.cpp has windows only if some block attends to the whole image")
        keys = {"spatial_merge_size": 2, "window_size": tower.integer("window_size"), "wa_layer_indexes": list(full)}
        output = text_width(config, "text_config", "")
        return Vision.from_config(tower, self.processor, image_size=NOMINAL_SIZE, output_width=output, keys=keys)
