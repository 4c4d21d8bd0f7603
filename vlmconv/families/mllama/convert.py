"""Llama 3.2 Vision, under the tensor names that Ollama gives it."""

import numpy as np

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Vision, depth, text_width
from vlmconv.conversion.names import Bare, Changed, Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor, compute
from vlmconv.families.mllama import MLLAMA
from vlmconv.families.shared.towers.pytorch import fixed, tower_keys
from vlmconv.families.shared.towers.siglip import SIGLIP_PIXELS
from vlmconv.mmproj.metadata import i32s
from vlmconv.projectors.graphs.mllama import GLOBAL_BLOCKS, MOST_TILES, TILES

#: What transformers' MllamaVisionConfig takes for absent keys.
TOWER_DEFAULTS = {
    "hidden_size": 1280,
    "hidden_act": "gelu",
    "num_hidden_layers": 32,
    "num_global_layers": 8,
    "attention_heads": 16,
    "intermediate_size": 5120,
    "image_size": 448,
    "patch_size": 14,
    "norm_eps": 1e-5,
    "max_num_tiles": 4,
    "intermediate_layers_indices": [3, 7, 15, 23, 30],
}


def _gate(target: str) -> Bare:
    """Gates are stored as the factors that they become."""

    def tanh(gate: Tensor, _: Vision) -> Tensor:
        return compute(lambda values: np.tanh(values, dtype=np.float64), gate.shape, f"tanh of {gate.origin}", gate)

    return Bare(Changed(target, tanh))


_BLOCK = {
    "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm", "mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"}, "self_attn.o_proj": "attn_output",
}  # fmt: skip
_NAMES = (
    Names("vision_model", "v", {
        "patch_embedding": "patch_embd", "class_embedding": Bare("class_embd"),
        "layernorm_pre": "pre_ln", "layernorm_post": "post_ln",
        "gated_positional_embedding.embedding": Bare("position_embd.weight"),
        "gated_positional_embedding.tile_embedding": "tile_position_embd",
        "gated_positional_embedding.gate": _gate("tile_position_embd.gate"),
        "pre_tile_positional_embedding.embedding": "pre_tile_position_embd",
        "pre_tile_positional_embedding.gate": _gate("pre_tile_position_embd.gate"),
        "post_tile_positional_embedding.embedding": "post_tile_position_embd",
        "post_tile_positional_embedding.gate": _gate("post_tile_position_embd.gate"),
    })
    | Names("vision_model.transformer.layers.{block}", "v.blk.{block}", _BLOCK)
    | Names("vision_model.global_transformer.layers.{index}", "v.global.blk.{index}", {
        **_BLOCK, "gate_attn": _gate("attn_gate"), "gate_ffn": _gate("ffn_gate"),
    })
    | Names("", "", {"multi_modal_projector": "mm.0"})
)  # fmt: skip


@register(MLLAMA)
class Mllama(Converter[Vision]):
    projector = "mllama"
    processor_defaults = {**SIGLIP_PIXELS, "resample": 2, "max_image_tiles": 4, "size": 224}
    tower_defaults = TOWER_DEFAULTS
    names = _NAMES

    def hparams(self, config: Config) -> Vision:
        tower, processor = self.tower, self.processor
        tiles = tower.integer("max_num_tiles", maximum=MOST_TILES)
        vision = Vision.from_config(
            tower,
            processor,
            heads=tower.integer("attention_heads", "num_attention_heads"),
            eps=tower.number("norm_eps"),
            activation=None,
            output_width=text_width(config),
            keys={
                **tower_keys(tower, processor),
                GLOBAL_BLOCKS: depth(tower, "num_global_layers"),
                TILES: tiles,
                "feature_layer": i32s(self._feature_layers(tower)),
            },
        )
        for key in ("do_resize", "do_pad"):
            fixed(processor, key, True)
        processor.require("max_image_tiles", tiles, why=f"the tower takes {tiles} tiles")
        if processor.side("size") != vision.image_size:
            processor.refuse("size", f"the tower takes tiles with a side of {vision.image_size}")
        return vision

    def _feature_layers(self, tower: Config) -> list[int]:
        key, blocks = "intermediate_layers_indices", depth(tower, "num_hidden_layers")
        indices = tower.integers(key)
        if not indices or not -blocks <= min(indices) <= max(indices) < blocks:
            tower.refuse(key, f"it must choose among the tower's {blocks} blocks")
        self.findings.warn(
            f"like transformers 5, the file takes the output of each block in {key}, whereas Meta's code takes its "
            f"input. For Meta's reading, lower each number by 1 with --set vision_config.{key}=[...]"
        )
        return [index % blocks + 1 for index in indices]

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        tensors["v.position_embd.gate"] = tensors["v.tile_position_embd.gate"].scale(-1).add(1)
