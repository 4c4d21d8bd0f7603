"""SigLIP 2 up to its last block but one, and LLaVA's MLP."""

from dataclasses import replace
from math import isqrt

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Vision, blocks_up_to, text_width
from vlmconv.conversion.names import Drop, Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.phi4_vision import PHI4_VISION
from vlmconv.families.shared.towers.patches import patch_kernel
from vlmconv.families.shared.towers.pixel_limits import limit_keys
from vlmconv.families.shared.towers.siglip import SIGLIP_DEFAULTS, SIGLIP_PIXELS, siglip_names


@register(PHI4_VISION)
class Phi4Vision(Converter[Vision]):
    projector = "phi4"
    layouts = "Microsoft"
    tower_defaults = SIGLIP_DEFAULTS | {"num_patches": 256}
    names = (
        siglip_names("vision_tower")
        | Names("vision_tower.post_layernorm", table={"weight": Drop(), "bias": Drop()})
        | Names("mm_projector", "mm", {"0": "0", "2": "2"})
    )

    def hparams(self, config: Config) -> Vision:
        """The makers' code builds its processor from the config alone."""
        config.require("mm_projector_type", "mlp2x_gelu")
        config.require("use_s2", False)
        patch = self.tower.side("patch_size")
        least, most = (
            config.integer(key, default=default, maximum=max(2**31 // patch**2 - 1, 1)) * patch**2
            for key, default in (("min_num_patches", 256), ("max_num_patches", 3600))
        )
        whole = Vision.from_config(
            self.tower,
            self.processor,
            image_size=isqrt(self.tower.integer("num_patches")) * patch,
            mean=SIGLIP_PIXELS["image_mean"],
            std=SIGLIP_PIXELS["image_std"],
            output_width=text_width(config, ""),
            keys=limit_keys((least, most)),
        )
        blocks = blocks_up_to(self.tower, "num_hidden_layers", -2, whole.blocks)
        return replace(whole, blocks=blocks, stored_blocks=whole.blocks)

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        tensors["v.patch_embd.weight"] = patch_kernel(tensors["v.patch_embd.weight"], hparams)
