"""LLaVA-OneVision 2.

The model turns neighbouring outputs of a head against each other, but takes their angles from a list that it repeats
once, so the two of a pair get different ones. The runtime turns twice, with a table of wavelengths for each of them.
"""

import numpy as np

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Vision
from vlmconv.conversion.names import Names, Rotary, Split
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor, constant
from vlmconv.families.onevision2 import ONEVISION2
from vlmconv.families.shared.towers.attention import fuse_attention
from vlmconv.families.shared.towers.pixel_limits import limit_keys, pixel_limits, require_cells, size_defaults
from vlmconv.families.shared.towers.qwen import output_width
from vlmconv.families.shared.towers.siglip import CLIP_PIXELS, siglip_names
from vlmconv.projectors.graphs.magevl import AXIS_SHARES

TOWER_DEFAULTS = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 448,
    "patch_size": 14,
    "layer_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "out_hidden_size": 1024,
    "spatial_merge_size": 3,
}
_FIXED = {
    "spatial_merge_size": 2,
    "hidden_act": "gelu",
    "layer_norm_type": "layer_norm",
    "use_head": False,
    "use_patch_position_encoding": False,
}
#: The digit `axis` stands for the two copies of the list of angles here.
_QK = [Rotary(f"attn_{part}", "axis frequency pair", "pair frequency axis") for part in "qk"]


@register(ONEVISION2)
class OneVision2(Converter[Vision]):
    projector = "magevl"
    layouts = "LMMs-Lab"
    resample = 3
    tower_defaults = TOWER_DEFAULTS
    processor_defaults = CLIP_PIXELS | size_defaults(56 * 56, 28 * 28 * 1280)
    names = (
        siglip_names("visual")
        | Names("visual.encoder.layers.{block}.self_attn", "v.blk.{block}", {
            "qkv": Split(*_QK, "attn_v"), "proj": "attn_out",
        })
        | Names("visual", "", {
            "layernorm_pre": "v.pre_ln", "merger.ln_q": "v.post_ln", "merger.mlp.0": "mm.0", "merger.mlp.2": "mm.2",
        })
    )  # fmt: skip

    def hparams(self, config: Config) -> Vision:
        tower = self.tower
        tower.require_each(_FIXED)
        require_cells(self.processor, tower.side("patch_size"))
        keys = {"spatial_merge_size": 2, **limit_keys(pixel_limits(self.processor))}
        return Vision.from_config(
            tower, self.processor, activation=None, output_width=output_width(config, tower), keys=keys
        )

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        fuse_attention(tensors)
        base, unit = self.tower.number("rope_theta"), hparams.width // hparams.heads // (2 * sum(AXIS_SHARES))
        lengths = [base ** (index / (share * unit)) for share in AXIS_SHARES for index in range(share * unit)]
        tensors["v.rope_freqs.weight"] = constant(np.repeat(lengths[::2] + lengths[1::2], 2), "rotary wavelengths")
