"""Gemma 3 and MedGemma."""

from math import isqrt

from vlmconv.config import Config
from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Vision, text_width
from vlmconv.conversion.names import Bare, Names
from vlmconv.conversion.registry import register
from vlmconv.families.shared.towers.siglip import SIGLIP_DEFAULTS, SIGLIP_PIXELS, siglip_names
from vlmconv.mmproj.graphs.gemma3 import PAN_AND_SCAN
from vlmconv.mmproj.metadata import boolean, u32
from vlmconv.tensor import Tensor

_NORM = "mm.soft_emb_norm.weight"


@register(
    "Gemma3ForConditionalGeneration",
    model_types=["gemma3"],
    examples=["google/gemma-3-4b-it", "google/medgemma-27b-it"],
)
class Gemma3(Converter[Vision]):
    family = "Gemma 3"
    projector = "gemma3"
    resample = 2
    processor_defaults = SIGLIP_PIXELS
    differences = ("llama.cpp pads an image that is not square with black, but the model's processor stretches it",)
    names = siglip_names("vision_tower") | Names("multi_modal_projector", "mm", {
        "mm_soft_emb_norm": "soft_emb_norm",
        "mm_input_projection_weight": Bare("input_projection.weight"),
    })  # fmt: skip

    def hparams(self, config: Config) -> Vision:
        tower = config.section("vision_config").with_defaults(SIGLIP_DEFAULTS)
        side = tower.side("image_size") // tower.side("patch_size")
        pooled = isqrt(config.integer("mm_tokens_per_image", default=256))
        if pooled > side:
            config.refuse("mm_tokens_per_image", f"the tower has only {side**2} patches")
        keys = {"projector.scale_factor": u32(side // pooled)}
        if self.processor.get("do_pan_and_scan"):
            keys[PAN_AND_SCAN] = boolean(True)
            self.findings.warn(
                "this model's processor adds crops of a long image (pan and scan), but llama.cpp does not"
            )
        return Vision.from_config(tower, self.processor, output_width=text_width(config), keys=keys)

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        tensors[_NORM] = tensors[_NORM].add(1)  # Gemma stores the gain of an RMS norm less one.
