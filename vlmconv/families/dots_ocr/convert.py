"""dots.ocr and dots.mocr."""

from collections.abc import Mapping

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Activation, Vision
from vlmconv.conversion.names import Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.families.dots_ocr import DOTS_OCR
from vlmconv.families.shared.towers.pixel_limits import limit_keys, pixel_limits, require_cells, size_defaults
from vlmconv.families.shared.towers.qwen import NOMINAL_SIZE, output_width, qwen_names
from vlmconv.families.shared.towers.siglip import CLIP_PIXELS

TOWER_DEFAULTS = {
    "embed_dim": 1536,
    "hidden_size": 1536,
    "intermediate_size": 4224,
    "num_hidden_layers": 42,
    "num_attention_heads": 12,
    "patch_size": 14,
    "rms_norm_eps": 1e-5,
    "use_bias": False,
}
_FIXED = {"spatial_merge_size": 2, "temporal_patch_size": 1, "post_norm": True, "is_causal": False}


@register(DOTS_OCR)
class DotsOcr(Converter[Vision]):
    projector = "dots_ocr"
    layouts = "rednote"
    resample = 3
    tower_defaults = TOWER_DEFAULTS
    processor_defaults = CLIP_PIXELS | size_defaults(56 * 56, 28 * 28 * 1280)
    names = (
        qwen_names("vision_tower", fused=True)
        | Names("vision_tower.blocks.{block}.mlp", "v.blk.{block}", {"fc1": "ffn_gate", "fc3": "ffn_up"})
        | Names("vision_tower.patch_embed.patchifier", "v", {"proj": "patch_embd", "norm": "pre_ln"})
        | Names("vision_tower", "mm", {
            "post_trunk_norm": "post_norm", "merger.ln_q": "input_norm", "merger.mlp.0": "0", "merger.mlp.2": "2",
        })
    )  # fmt: skip

    def hparams(self, config: Config) -> Vision:
        tower = self.tower
        tower.require_each(_FIXED)
        require_cells(self.processor, tower.side("patch_size"))
        return Vision.from_config(
            tower,
            self.processor,
            width=tower.integer("embed_dim"),
            eps=tower.number("rms_norm_eps"),
            activation=Activation.SILU,
            image_size=NOMINAL_SIZE,
            output_width=output_width(config, tower, "hidden_size"),
            keys={"projector.scale_factor": 2, **limit_keys(pixel_limits(self.processor))},
        )

    def expected(self, config: Config) -> Mapping[str, bool]:
        layers = ("attn_qkv", "attn_out", "ffn_gate", "ffn_up", "ffn_down")
        return {f"v.blk.{{block}}.{layer}.bias": self.tower.flag("use_bias") for layer in layers}
