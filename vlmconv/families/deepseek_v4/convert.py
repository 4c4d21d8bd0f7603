"""One tower, whose settings V4 states at the top of its config and V4.1 in a section. Neither has a processor."""

from collections.abc import Mapping
from typing import ClassVar

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Activation, Vision, depth, text_width
from vlmconv.conversion.names import Bare, Changed, Names, Split, Table
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.deepseek_v4 import DEEPSEEK_V4, DEEPSEEK_V41
from vlmconv.families.shared.towers.siglip import SIGLIP_PIXELS
from vlmconv.projectors.graphs.deepseek4v import DeepSeek4, DeepSeek41


def _kernel(matrix: Tensor, vision: Vision) -> Tensor:
    return matrix.reshape(vision.width, 3, vision.patch_size, vision.patch_size)


_ENDS: Table = {
    "vision.patch_embed.proj.weight": Bare(Changed("v.patch_embd.weight", _kernel)),
    "vision.patch_embed.proj.bias": Bare("v.patch_embd.bias"),
    "vision.norm": "v.post_ln",
    "aligner.w1": "mm.1",
    "aligner.w2": "mm.2",
    "image_newline": Bare("v.image_newline"),
    **{f"image_{name}": Bare(f"v.token_embd.img_{name}") for name in ("start", "end", "pad")},
}
_BLOCK: Table = {
    "norm1": "ln1",
    "attn.wqkv": "attn_qkv",
    "attn.wo": "attn_out",
    "norm2": "ln2",
    "mlp.w1": Split("ffn_gate", "ffn_up"),
    "mlp.w2": "ffn_down",
}


@register(DEEPSEEK_V4)
class V4(Converter[Vision]):
    projector = "deepseek4v"
    layouts = "DeepSeek"
    tower_sections = ("",)
    names = Names(table=_ENDS) | Names("vision.blocks.{block}", "v.blk.{block}", _BLOCK)
    prefix: ClassVar[str] = "vision_"
    #: The keys of the width, the heads, the depth and the FFN's width.
    sizes: ClassVar[tuple[str, ...]] = ("dim", "n_heads", "n_layers", "inter_dim")
    fixed: ClassVar[Mapping[str, object]] = {"max_n_token": DeepSeek4.budget, "max_wh_ratio": DeepSeek4.widest}

    @classmethod
    def accepts(cls, config: Config) -> bool:
        """The models for text alone have the same name."""
        return bool(config.get("vision_n_layers"))

    def hparams(self, config: Config) -> Vision:
        tower, prefix = self.tower, self.prefix
        for key, value in {"rope_theta": 10_000, **self.fixed}.items():
            tower.require(prefix + key, value)
        width, heads, blocks, ffn = (prefix + key for key in self.sizes)
        patch, merge = (tower.integer(prefix + key, maximum=128) for key in ("patch_size", "downsample_ratio"))
        return Vision(
            width=tower.integer(width),
            heads=tower.integer(heads),
            blocks=depth(tower, blocks),
            ffn=tower.integer(ffn),
            eps=1e-6,
            activation=Activation.SILU,
            image_size=16 * merge * patch,
            patch_size=patch,
            mean=SIGLIP_PIXELS["image_mean"],
            std=SIGLIP_PIXELS["image_std"],
            output_width=text_width(config, "text_config", ""),
            keys={"projector.scale_factor": merge, "image_min_pixels": tower.integer(f"{prefix}min_pixels", minimum=0)},
        )


@register(DEEPSEEK_V41)
class V41(V4):
    projector = "deepseek41v"
    tower_sections = ("vision_config",)
    prefix = ""
    sizes = ("hidden_size", "num_attention_heads", "num_hidden_layers", "intermediate_size")
    fixed = {"max_image_tokens": DeepSeek41.budget, "max_wh_ratio": DeepSeek41.widest}

    @classmethod
    def accepts(cls, config: Config) -> bool:
        return config.has("vision_config") and config.get("vision_config.num_hidden_layers") != 0
