"""MiniMax-M3, in MiniMax's layout and in transformers'."""

import numpy as np

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import GELUS, Vision, text_width
from vlmconv.conversion.names import Changed, Names, Table
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor, compute
from vlmconv.families.minimax_m3 import MINIMAX_M3
from vlmconv.families.shared.towers.pixel_limits import limit_keys, pixel_limits, require_cells, size_defaults
from vlmconv.families.shared.towers.qwen import NOMINAL_SIZE, cut_patch_kernel, require_qwen_tower
from vlmconv.families.shared.towers.siglip import BLOCK, CLIP_PIXELS
from vlmconv.projectors.graphs.dynamic import TRAINED_IMAGE_KEYS, Limits

TOWER_DEFAULTS = {
    "hidden_size": 1280,
    "intermediate_size": 5120,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "patch_size": 14,
    "layer_norm_eps": 1e-5,
}
_LIMITS = (56 * 56, 672 * 672)


def _by_axis(tensor: Tensor, vision: Vision) -> Tensor:
    """The model pairs the halves of all that it rotates in a head; the runtime, the halves of each axis's share."""
    head = vision.width // vision.heads
    heads = tensor.reshape(vision.heads, head, -1)
    rotated = np.arange(head // 6 * 6).reshape(2, 3, head // 6).swapaxes(0, 1).ravel()
    order = [*rotated, *range(len(rotated), head)]
    return compute(lambda values: values[:, order], tensor.shape, f"{tensor.origin} permuted", heads)


_BLOCK: Table = {**BLOCK, **{f"self_attn.{part}_proj": Changed(f"attn_{part}", _by_axis) for part in "qk"}}


@register(MINIMAX_M3)
class MiniMaxM3(Converter[Vision]):
    projector = "minimax_m3"
    layouts = "MiniMax, transformers"
    resample = 3
    tower_defaults = TOWER_DEFAULTS
    processor_defaults = CLIP_PIXELS | size_defaults(*_LIMITS)
    names = (
        Names("vision_tower.encoder.layers.{block}", "v.blk.{block}", _BLOCK)
        | Names("vision_tower.layers.{block}", "v.blk.{block}", _BLOCK)
        | Names("vision_tower", "v", {
            "embeddings.patch_embedding": "patch_embd", "embeddings.proj": "patch_embd", "pre_layrnorm": "pre_ln",
        })
        | Names("multi_modal_projector", "mm", {
            "linear_1": "1", "linear_2": "2", "merge_linear_1": "merger.fc1", "merge_linear_2": "merger.fc2",
        })
        | Names("patch_merge_mlp", "mm.merger", {"linear_1": "fc1", "linear_2": "fc2"})
    )  # fmt: skip
    required_section = "vision_config"

    def hparams(self, config: Config) -> Vision:
        tower = self.tower
        require_qwen_tower(tower)
        tower.require("hidden_act", *GELUS)
        tower.require("rope_mode", "3d")
        tower.require("img_token_compression_config.spatial_merge_size", 2)
        config.require("projector_hidden_act", *GELUS)
        config.require("vision_feature_layer", -1)
        require_cells(self.processor, tower.side("patch_size"))
        return Vision.from_config(
            tower,
            self.processor,
            activation=None,
            image_size=NOMINAL_SIZE,
            output_width=text_width(config),
            keys={"spatial_merge_size": 2, **limit_keys(self._limits(), TRAINED_IMAGE_KEYS)},
        )

    def _limits(self) -> Limits:
        """MiniMax's own file has a `size` that its processor passes over."""
        processor = self.processor
        if processor.get("size") != [672, 672]:
            return pixel_limits(processor)
        return processor.integer("min_pixels", default=_LIMITS[0]), processor.integer("max_pixels", default=_LIMITS[1])

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        cut_patch_kernel(tensors)
