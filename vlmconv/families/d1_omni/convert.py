"""LFM2-VL's tower and LFM2-Audio's conformer. The model's code fixes all that a processor would state."""

from math import isqrt

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Vision, text_width
from vlmconv.conversion.names import Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.d1_omni import D1_OMNI
from vlmconv.families.shared.towers.conformer import FastConformer, conformer_names
from vlmconv.families.shared.towers.patches import patch_kernel
from vlmconv.families.shared.towers.siglip import SIGLIP_DEFAULTS, SIGLIP_PIXELS, siglip_names

_ADAPTER = {
    "adapter.norm": "0",
    "adapter.linear_1": "1",
    "adapter.linear_2": "3",
    "residual.ln": "4",
    "residual.down": "5",
    "residual.up": "6",
}


@register(D1_OMNI)
class D1Vision(Converter[Vision]):
    projector = "d1omni_v"
    layouts = "Liquid AI"
    has_reference = False
    tower_defaults = SIGLIP_DEFAULTS | {"num_patches": 256}
    names = (
        siglip_names("vision.tower")
        | siglip_names("vision.tower.vision_model")
        | Names("vision.projector", "mm", {"linear_1": "1", "linear_2": "2"})
    )

    def hparams(self, config: Config) -> Vision:
        return Vision.from_config(
            self.tower,
            self.processor,
            image_size=isqrt(self.tower.integer("num_patches")) * self.tower.side("patch_size"),
            mean=SIGLIP_PIXELS["image_mean"],
            std=SIGLIP_PIXELS["image_std"],
            output_width=text_width(config),
            keys={"projector.scale_factor": 2},
        )

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        tensors["v.patch_embd.weight"] = patch_kernel(tensors["v.patch_embd.weight"], hparams)


@register(D1_OMNI)
class D1Audio(FastConformer):
    projector = "d1omni_a"
    has_reference = False
    tower_sections = ("audio_config",)
    names = conformer_names("audio.encoder") | Names("audio", "mm.a.mlp", _ADAPTER)
    required_section = "audio_config"
