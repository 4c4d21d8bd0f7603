"""Gemma 3 and MedGemma."""

from math import isqrt

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Vision, text_width
from vlmconv.conversion.names import Bare, Changed, Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.families.gemma3 import GEMMA3, PAN_AND_SCAN
from vlmconv.families.shared.towers.siglip import SIGLIP_DEFAULTS, SIGLIP_PIXELS, siglip_names
from vlmconv.mmproj.metadata import boolean, u32
from vlmconv.projectors.graphs.gemma3 import PAN_AND_SCAN as PAN_AND_SCAN_KEY


@register(GEMMA3)
class Gemma3(Converter[Vision]):
    projector = "gemma3"
    resample = 2
    square_input = True
    processor_defaults = SIGLIP_PIXELS
    tower_defaults = SIGLIP_DEFAULTS
    names = siglip_names("vision_tower") | Names("multi_modal_projector", "mm", {
        # Gemma stores the gain of an RMS norm less one.
        "mm_soft_emb_norm": Changed("soft_emb_norm", lambda gain, _: gain.add(1)),
        "mm_input_projection_weight": Bare("input_projection.weight"),
    })  # fmt: skip

    def hparams(self, config: Config) -> Vision:
        tower = self.tower
        side = tower.side("image_size") // tower.side("patch_size")
        pooled = isqrt(config.integer("mm_tokens_per_image", default=256))
        if pooled > side:
            config.refuse("mm_tokens_per_image", f"the tower has only {side**2} patches")
        keys = {"projector.scale_factor": u32(side // pooled)}
        if self.processor.switch("do_pan_and_scan", False):
            keys[PAN_AND_SCAN_KEY] = boolean(True)
            self.warn_of(PAN_AND_SCAN)
        return Vision.from_config(tower, self.processor, output_width=text_width(config), keys=keys)
