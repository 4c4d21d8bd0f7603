"""Llama 3.2 Vision."""

from typing import Any

import PIL.Image
from torch import Tensor, nn

from vlmconv.core.errors import FormatError
from vlmconv.core.registry import register
from vlmconv.families.mllama import MLLAMA
from vlmconv.projectors.graphs.mllama import Mllama
from vlmconv.projectors.graphs.parts import block_names
from vlmconv.runtime.media import Image
from vlmconv.runtime.pytorch.network import Network, frozen, weightless
from vlmconv.runtime.pytorch.parts import FEED_FORWARD, statistics

_STEM = {
    "patch_embedding": "patch_embd",
    "layernorm_pre": "pre_ln",
    "layernorm_post": "post_ln",
    "pre_tile_positional_embedding.embedding": "pre_tile_position_embd",
    "gated_positional_embedding.tile_embedding": "tile_position_embd",
    "post_tile_positional_embedding.embedding": "post_tile_position_embd",
}
_BLOCK = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part[0]}_proj": f"attn_{part}" for part in ("q", "k", "v", "output")},
    **FEED_FORWARD,
}


@register(MLLAMA)
class MllamaNetwork(Network[Mllama]):
    projectors = ("mllama",)

    def build(self) -> None:
        from transformers import MllamaImageProcessorPil, MllamaVisionModel

        graph = self.graph
        self.processor = MllamaImageProcessorPil(
            size=dict.fromkeys(("height", "width"), graph.image_size),
            max_image_tiles=graph.tiles,
            resample=graph.resample,
            **statistics(graph),
        )
        self.tower = tower = self.fill_all(weightless(lambda: MllamaVisionModel(self._config())), "v", _STEM)
        tower.class_embedding = frozen(self.tensor("v.class_embd", 1))
        self._fill_positions(tower)
        blocks = [*tower.transformer.layers, *tower.global_transformer.layers]
        for block, name in zip(blocks, [*block_names(graph), *graph.global_blocks], strict=True):
            self.fill_all(block, name, _BLOCK)
            if block.is_gated:
                block.gate_attn, block.gate_ffn = self._gate(f"{name}.attn_gate"), self._gate(f"{name}.ffn_gate")
        self.watch(blocks)
        self.project = self.linear("mm.0")

    def _config(self) -> Any:
        from transformers.models.mllama.configuration_mllama import MllamaVisionConfig

        graph = self.graph
        return MllamaVisionConfig(
            hidden_size=graph.width,
            hidden_act=graph.activation,
            num_hidden_layers=graph.blocks,
            num_global_layers=len(graph.global_blocks),
            attention_heads=graph.heads,
            image_size=graph.image_size,
            patch_size=graph.patch_size,
            norm_eps=graph.eps,
            max_num_tiles=graph.tiles,
            intermediate_layers_indices=[layer - 1 for layer in graph.feature_layers],
            supported_aspect_ratios=[[rows, columns] for columns, rows in graph.grids],
            attn_implementation="sdpa",
        )

    def _fill_positions(self, tower: Any) -> None:
        tower.gated_positional_embedding.embedding = frozen(self.tensor("v.position_embd.weight", 2))
        for module, table in (("pre_tile", "pre_tile"), ("gated", "tile"), ("post_tile", "post_tile")):
            getattr(tower, f"{module}_positional_embedding").gate = self._gate(f"v.{table}_position_embd.gate")
        total = sum(self.graph.tensors[f"v.{table}position_embd.gate"].numpy().item() for table in ("", "tile_"))
        if not abs(total - 1) < 1e-3:
            raise FormatError("v.position_embd.gate and v.tile_position_embd.gate must add up to 1")

    def _gate(self, name: str) -> nn.Parameter:
        """The file holds the factor, and transformers' module takes its tanh."""
        return frozen(self.tensor(name, 1).atanh())

    def embed(self, media: Image) -> Tensor:
        inputs = self.processor([PIL.Image.fromarray(media.pixels)], return_tensors="pt")
        grid, used = (inputs[name].to(self.device) for name in ("aspect_ratio_ids", "aspect_ratio_mask"))
        features = self.tower(self.enter(inputs["pixel_values"]), grid, used).last_hidden_state
        embeddings: Tensor = self.project(features[0, 0, : int(inputs["aspect_ratio_mask"].sum())])
        return embeddings
