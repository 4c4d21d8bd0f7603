"""Inkling 2 and Inkling 2 Loop, in their makers' layout and in transformers'."""

from collections.abc import Mapping

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import GELUS, Vision, text_width
from vlmconv.conversion.names import Bare, Changed, Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.inkling2 import INKLING2
from vlmconv.families.shared.towers.patches import patch_kernel
from vlmconv.families.shared.towers.perception import BLOCK, built_in_pixels
from vlmconv.families.shared.towers.qwen import require_rotary, require_table
from vlmconv.families.shared.towers.siglip import SIGLIP_PIXELS

TOWER_DEFAULTS = {
    "hidden_size": 1024,
    "num_hidden_layers": 23,
    "num_attention_heads": 16,
    "patch_size": 20,
    "layer_norm_eps": 1e-5,
    "mlp_ratio": 4.0,
    "spatial_merge_size": 2,
    "posemb_grid_size": 32,
    "projector_bias": False,
}


def _tower_names(root: str) -> Names:
    attention = {f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"}
    return Names(f"{root}.layers.{{block}}", "v.blk.{block}", {**BLOCK, **attention}) | Names(root, "v", {
        "embeddings.patch_embedding": Changed("patch_embd", patch_kernel),
        "embeddings.position_embedding": Bare("position_embd.weight"),
        "embeddings.position_embedding.weight": Bare("position_embd.weight"),
        "embeddings.class_embedding": Bare("class_embd"),
        "embeddings.cls_position_embedding": Bare("class_position_embd.weight"),
        "ln_pre": "pre_ln", "pre_layernorm": "pre_ln",
    })  # fmt: skip


@register(INKLING2)
class Inkling2(Converter[Vision]):
    projector = "inkling2v"
    layouts = "original, transformers"
    tower_defaults = TOWER_DEFAULTS
    processor_defaults = SIGLIP_PIXELS
    names = (
        _tower_names("visual.backbone")
        | _tower_names("vision_tower")
        | Names("visual", "mm", {"proj_in": "1", "proj_out": "2"})
        | Names("vision_tower.merger", "mm", {"linear_1": "1", "linear_2": "2"})
    )
    required_section = "vision_config"

    def hparams(self, config: Config) -> Vision:
        tower, processor = self.tower, self.processor
        require_rotary(tower)
        tower.require("hidden_act", *GELUS)
        patch = tower.side("native_patch_size", "patch_size")
        merge = tower.integer("adapter_merge_size", "spatial_merge_size", minimum=2)
        if processor.has("size") and processor.side("size") != patch * merge:
            processor.refuse("size", f"the tower's cells have a side of {patch * merge}")
        if tower.has("intermediate_size"):
            ffn = tower.integer("intermediate_size")
        else:
            ffn = int(tower.integer("hidden_size") * tower.number("mlp_ratio"))
        return Vision.from_config(
            tower,
            processor,
            ffn=ffn,
            activation=None,
            patch_size=patch,
            image_size=patch * tower.integer("posemb_grid_size"),
            output_width=text_width(config),
            keys={"spatial_merge_size": merge},
            **built_in_pixels(processor),
        )

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        require_table(tensors, hparams)

    def expected(self, config: Config) -> Mapping[str, bool]:
        return dict.fromkeys(("mm.1.bias", "mm.2.bias"), self.tower.flag("projector_bias"))
