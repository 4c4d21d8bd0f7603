"""Llama 4 Scout and Maverick."""

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Activation, Vision, text_width
from vlmconv.conversion.names import Bare, Names
from vlmconv.conversion.rewrites.pinpoints import set_pinpoints
from vlmconv.conversion.workarounds import Workaround
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.llama4 import LLAMA4, TOKEN_ORDER
from vlmconv.families.llama4.convert_order import transpose_cells
from vlmconv.families.shared.towers.qwen import require_rotary
from vlmconv.families.shared.towers.siglip import SIGLIP_PIXELS
from vlmconv.mmproj.metadata import Value, boolean, u32
from vlmconv.projectors.graphs.geometry import MAX_TILES, tile_grids
from vlmconv.projectors.graphs.llama4 import FILLS_CANVAS, LONGEST_GRID, MOST_TILES, TRANSPOSING_BLOCK

BY_ROWS = Workaround(
    TRANSPOSING_BLOCK,
    "added a block that transposes each tile's tokens, because llama.cpp gives them column by column; a build without "
    "that fault needs --runtime plain",
    needs_the_fault=True,
)
MORE_GRIDS = Workaround(
    "llama4-pinpoints", f"listed the model's tile grids beyond llama.cpp's {LONGEST_GRID}x{LONGEST_GRID} as pinpoints"
)

TOWER_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 5632,
    "num_hidden_layers": 34,
    "num_attention_heads": 16,
    "image_size": 448,
    "patch_size": 14,
    "pixel_shuffle_ratio": 0.5,
}


@register(LLAMA4)
class Llama4(Converter[Vision]):
    projector = "llama4"
    resample = 3
    processor_defaults = SIGLIP_PIXELS | {"max_patches": 16}
    tower_defaults = TOWER_DEFAULTS
    names = (
        Names("vision_model", "v", {
            "patch_embedding.linear": "patch_embd",
            "class_embedding": Bare("class_embd"),
            "positional_embedding_vlm": Bare("position_embd.weight"),
            "layernorm_pre": "pre_ln", "layernorm_post": "post_ln",
        })
        | Names("vision_model.model.layers.{block}", "v.blk.{block}", {
            "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v",
            "self_attn.o_proj": "attn_out", "mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down",
            "input_layernorm": "ln1", "post_attention_layernorm": "ln2",
        })
        | Names("vision_model.vision_adapter.mlp", "mm.model.mlp", {"fc1": "1", "fc2": "2"})
        | Names("multi_modal_projector", "mm.model", {"linear_1": "fc"})
    )  # fmt: skip

    def hparams(self, config: Config) -> Vision:
        tower = self.tower
        require_rotary(tower)
        keys = {
            "projector.scale_factor": u32(tower.reciprocal("pixel_shuffle_ratio")),
            MOST_TILES: u32(self.processor.integer("max_patches", maximum=MAX_TILES)),
        }
        if self.processor.switch("resize_to_max_canvas", False):
            keys[FILLS_CANVAS] = boolean(True)
        # The model reads neither `norm_eps` nor `hidden_act`.
        vision = Vision.from_config(
            tower, self.processor, eps=1e-5, activation=Activation.GELU, output_width=text_width(config), keys=keys
        )
        for key in ("size.height", "size.width"):
            self.processor.require(key, vision.image_size, why=f"the tower takes tiles of {vision.image_size}")
        return vision

    def rewrite(self, tensors: dict[str, Tensor], metadata: dict[str, Value], hparams: Vision) -> None:
        if BY_ROWS.suits(self.job.runtime):
            transpose_cells(tensors, metadata, hparams)
            self.apply(BY_ROWS)
        else:
            self.warn_of(TOKEN_ORDER)
        grids = [grid for grid in tile_grids(1, metadata[MOST_TILES].value) if max(grid) > LONGEST_GRID]
        if grids and MORE_GRIDS.suits(self.job.runtime):
            tile = hparams.image_size
            set_pinpoints(metadata, [(columns * tile, rows * tile) for columns, rows in grids])
            self.apply(MORE_GRIDS)
