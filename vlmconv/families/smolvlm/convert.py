"""SmolVLM, SmolVLM2 and Idefics3."""

from collections.abc import Mapping

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Vision, text_width
from vlmconv.conversion.names import Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.families.shared.towers.siglip import SIGLIP_DEFAULTS, SIGLIP_PIXELS, siglip_names
from vlmconv.families.smolvlm import ALWAYS_TILES, SMOLVLM
from vlmconv.mmproj.metadata import boolean, u32

TOWER_DEFAULTS = SIGLIP_DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}


@register(SMOLVLM)
class SmolVLM(Converter[Vision]):
    projector = "idefics3"
    resample = 1
    processor_defaults = SIGLIP_PIXELS | {"size.longest_edge": 1456}
    tower_defaults = TOWER_DEFAULTS
    names = siglip_names("vision_model") | Names("connector.modality_projection", "mm.model", {"proj": "fc"})

    def hparams(self, config: Config) -> Vision:
        tower = self.tower
        processor = self.processor
        keys = {
            "projector.scale_factor": u32(config.integer("scale_factor", default=2, minimum=2)),
            "preproc_image_size": u32(longest := processor.integer("size.longest_edge")),
        }
        if not (splits := processor.switch("do_image_splitting", True)):
            keys["vlmconv.processor.do_image_splitting"] = boolean(False)
        vision = Vision.from_config(tower, processor, output_width=text_width(config), keys=keys)
        if not splits or longest <= vision.image_size:
            self.warn_of(ALWAYS_TILES)
        why = f"llama.cpp cuts tiles of the tower's image_size, {vision.image_size}"
        processor.require("max_image_size.longest_edge", vision.image_size, why=why)
        return vision

    def expected(self, config: Config) -> Mapping[str, bool]:
        return {"v.post_ln.weight": True, "v.post_ln.bias": True}
