"""HunYuan-VL, the architecture of HunyuanOCR."""

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import GELUS, Activation, Vision, text_width
from vlmconv.conversion.names import Bare, Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.hunyuanvl import HUNYUAN_VL
from vlmconv.families.shared.towers.pixel_limits import limit_keys, pixel_limits, require_cells, size_defaults
from vlmconv.families.shared.towers.qwen import require_table
from vlmconv.families.shared.towers.siglip import BLOCK, CLIP_PIXELS
from vlmconv.mmproj.metadata import u32

TOWER_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "max_image_size": 2048,
    "patch_size": 16,
    "rms_norm_eps": 1e-5,
}

_BLOCK = BLOCK | {
    "self_attn.o_proj": "attn_out",
    "input_layernorm": "ln1", "post_attention_layernorm": "ln2",
    "mlp.dense_h_to_4h": "ffn_up", "mlp.dense_4h_to_h": "ffn_down",
}  # fmt: skip


def _names(root: str, merger: str, convolutions: tuple[str, str]) -> Names:
    return (
        Names(f"{root}.embeddings", "v", {"patch_embedding": "patch_embd", "position_embedding": "position_embd"})
        | Names(f"{root}.layers.{{block}}", "v.blk.{block}", _BLOCK)
        | Names(f"{root}.{merger}", "", {
            "before_rms": "mm.pre_norm", convolutions[0]: "mm.0", convolutions[1]: "mm.2",
            "mlp": "mm.model.fc", "after_rms": "mm.post_norm", "image_newline": Bare("v.image_newline"),
            "image_begin": Bare("mm.image_begin"), "image_end": Bare("mm.image_end"),
            "image_sep": Bare("v.view_seperator"),
        })
    )  # fmt: skip


@register(HUNYUAN_VL)
class HunyuanVL(Converter[Vision]):
    projector = "hunyuanvl"
    layouts = "Tencent, transformers"
    processor_defaults = CLIP_PIXELS | size_defaults(512 * 512, 2048 * 2048)
    tower_defaults = TOWER_DEFAULTS
    names = _names("vit", "perceive", ("proj.0", "proj.2")) | _names(
        "vision_tower", "patch_merger", ("proj_conv", "proj_out")
    )

    def hparams(self, config: Config) -> Vision:
        tower = self.tower
        tower.require("hidden_act", *GELUS)
        tower.require("interpolate_mode", "bilinear")
        tower.require("spatial_merge_size", 2)
        require_cells(self.processor, tower.side("patch_size"))
        return Vision.from_config(
            tower,
            self.processor,
            heads=tower.integer("attention_heads", "num_attention_heads"),
            eps=tower.number("layer_norm_eps", "rms_norm_eps"),
            activation=Activation.GELU,
            image_size=tower.integer("max_image_size"),
            output_width=text_width(config, "text_config", ""),
            keys={"spatial_merge_size": u32(2), **limit_keys(pixel_limits(self.processor))},
        )

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        """Row 0 of the table is that of a class token, which the model does not have."""
        table = tensors["v.position_embd.weight"]
        tensors["v.position_embd.weight"] = table.slice(1, table.shape[0] if table.shape else 0)
        require_table(tensors, hparams)
