"""SAM with two strided convolutions after its neck: the first encoder of DeepSeek-OCR and its kin."""

from collections.abc import Mapping
from typing import Any

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import ACTIVATIONS, Vision, depth, pixel_statistics, text_width
from vlmconv.conversion.names import Bare, Names, Rule
from vlmconv.conversion.rewrites.two_sizes import Resampling, solved_table
from vlmconv.conversion.workarounds import Workaround
from vlmconv.core.config import Config
from vlmconv.core.tensor import Tensor
from vlmconv.families.shared.towers.resampling import antialiased_matrix, bicubic_matrix
from vlmconv.families.shared.towers.siglip import SIGLIP_PIXELS
from vlmconv.mmproj.metadata import Value, u32
from vlmconv.projectors.graphs.deepseekocr import (
    GLOBAL_BLOCKS,
    MOST_TILES,
    OVERVIEW,
    PATCH,
    SAM_TABLE,
    SOLVED_SIDE,
    TABLE_FOR_TWO_SIZES,
)

TWO_SIZES = Workaround(
    TABLE_FOR_TWO_SIZES,
    "stored SAM's position table in a form that is right for tiles too, because llama.cpp shrinks it without "
    "antialiasing",
    needs_the_fault=True,
)

SAM_DEFAULTS = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "window_size": 14,
    "global_attn_indexes": GLOBAL_BLOCKS,
    "hidden_act": "gelu",
}

_BLOCK: Mapping[str, str | Rule] = {
    "attn.qkv": "attn.qkv", "attn.proj": "attn.out", "mlp.lin1": "mlp.lin1", "mlp.lin2": "mlp.lin2",
    "attn.rel_pos_h": Bare("attn.pos_h.weight"), "attn.rel_pos_w": Bare("attn.pos_w.weight"),
}  # fmt: skip

#: With the projector and the separator, which all of these models have; in DeepSeek's names, then in transformers'.
SAM_NAMES = (
    Names("sam_model", "v.sam", {
        "pos_embed": Bare("pos_embd.weight"), "patch_embed.proj": "patch_embd",
        "neck.{index}": "neck.{index}", "net_2": "net_2", "net_3": "net_3",
    })
    | Names("sam_model.blocks.{block}", "v.sam.blk.{block}", {"norm1": "pre_ln", "norm2": "post_ln", **_BLOCK})
    | Names(table={"projector.layers": "mm.model.fc", "view_seperator": Bare("v.view_seperator")})
    | Names("vision_tower.sam_encoder", "v.sam", {
        "pos_embed": Bare("pos_embd.weight"), "patch_embed.projection": "patch_embd",
        "neck.conv1": "neck.0", "neck.layer_norm1": "neck.1", "neck.conv2": "neck.2", "neck.layer_norm2": "neck.3",
        "proj.conv1": "net_2", "proj.conv2": "net_3",
    })
    | Names("vision_tower.sam_encoder.layers.{block}", "v.sam.blk.{block}", {
        "layer_norm1": "pre_ln", "layer_norm2": "post_ln", **_BLOCK,
    })
    | Names(table={"multi_modal_projector": "mm.model.fc", "view_separator": Bare("v.view_seperator")})
)  # fmt: skip


class OnSam(Converter[Vision]):
    """A model whose second encoder takes SAM's output. The common keys describe that encoder."""

    layouts = "DeepSeek, transformers"
    resample = 3

    def vision_on_sam(self, config: Config, tile: int, keys: Mapping[str, Value], **encoder: Any) -> Vision:
        sam = config.section("vision_config.sam_config", "vision_config.width.sam_vit_b").with_defaults(SAM_DEFAULTS)
        config.require("projector_config.projector_type", "linear")
        # DeepSeek's code has the statistics built in, so its checkpoints need no processor file.
        stated = self.processor.document.found or config.has("vision_config.sam_config")
        mean, std = pixel_statistics(self.processor) if stated else SIGLIP_PIXELS.values()
        return Vision(
            **encoder,
            activation=sam.choice("hidden_act", ACTIVATIONS),
            image_size=OVERVIEW,
            patch_size=PATCH,
            mean=mean,
            std=std,
            output_width=text_width(config, "text_config", "language_config", ""),
            keys={**_sam_keys(sam), **_tile_keys(self.processor, tile), **keys},
        )

    def solve_sam_table(self, tensors: dict[str, Tensor], tile: int) -> None:
        own = OVERVIEW // PATCH
        sides = own, tile // PATCH
        sizes = [Resampling(antialiased_matrix(own, side), bicubic_matrix(SOLVED_SIDE, side)) for side in sides]
        table = tensors[SAM_TABLE].reshape(own, own, -1)
        tensors[SAM_TABLE] = solved_table(table, bicubic_matrix(own, SOLVED_SIDE), sizes)
        self.apply(TWO_SIZES)


def _sam_keys(sam: Config) -> dict[str, Value]:
    for key, side in {"image_size": OVERVIEW, "patch_size": PATCH}.items():
        sam.require(key, side, [side, side])
    for key in ("qkv_bias", "use_abs_pos", "use_rel_pos"):
        sam.require(key, True)
    sam.require("layer_norm_eps", 1e-6)
    blocks = depth(sam, "num_hidden_layers", "layers")
    if (set(sam.integers("global_attn_indexes")) ^ set(GLOBAL_BLOCKS)) & set(range(blocks)):
        sam.refuse("global_attn_indexes", f"llama.cpp attends globally in exactly the blocks {list(GLOBAL_BLOCKS)}")
    return {
        "sam.block_count": u32(blocks),
        "sam.embedding_length": u32(sam.integer("hidden_size", "width")),
        "sam.head_count": u32(sam.integer("num_attention_heads", "heads")),
        "window_size": u32(sam.integer("window_size")),
    }


def _tile_keys(processor: Config, tile: int) -> dict[str, Value]:
    processor.require("size.height", OVERVIEW)
    processor.require("size.width", OVERVIEW)
    processor.require("tile_size", tile)
    processor.require("crop_to_patches", True)
    processor.require("background_color", [127, 127, 127])
    return {
        "preproc_min_tiles": u32(processor.integer("min_patches", default=2)),
        "preproc_max_tiles": u32(processor.integer("max_patches", maximum=MOST_TILES)),
    }
