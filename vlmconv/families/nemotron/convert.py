"""Nemotron's RADIO tower, under NVIDIA's names and under those of two versions of transformers."""

from collections.abc import Mapping
from math import isqrt
from typing import Any

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import GELUS, Activation, Vision, pixel_statistics, text_width
from vlmconv.conversion.names import Bare, Changed, Drop, Names, Table
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.nemotron import NANO_VL, OMNI
from vlmconv.families.shared.towers.attention import fuse_attention
from vlmconv.families.shared.towers.pixel_limits import limit_keys
from vlmconv.families.shared.towers.resampling import resize_table
from vlmconv.families.shared.towers.siglip import CLIP_PIXELS
from vlmconv.projectors.graphs.geometry import MAX_TILES
from vlmconv.projectors.graphs.nemotron import MOST_TILES, THUMBNAIL

#: NVIDIA's configs name this size, ViT-H, and do not spell it out.
TOWER_DEFAULTS = {
    "hidden_size": 1280,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "mlp_ratio": 4.0,
    "layer_norm_eps": 1e-6,
    "patch_size": 16,
}
_TABLE, _VIDEO_KERNEL = "v.position_embd.weight", "v.patch_embd.weight.1"


def _kernel(matrix: Tensor, vision: Vision) -> Tensor:
    return matrix.reshape(vision.width, -1, vision.patch_size, vision.patch_size)


_STEM = {
    **dict.fromkeys(("embedder.weight", "patch_projection.weight"), Bare(Changed("v.patch_embd.weight", _kernel))),
    **dict.fromkeys(("video_embedder.weight", "video_patch_projection.weight"), Bare(Changed(_VIDEO_KERNEL, _kernel))),
    **dict.fromkeys(("pos_embed", "position_embedding"), Bare(_TABLE)),
    **dict.fromkeys(("cls_token.token", "cls_register_token"), Bare("v.class_embd")),
}
_BLOCK: Table = {
    "norm1": "ln1", "norm2": "ln2", "mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down",
    "attn.qkv": "attn_qkv", "attn.proj": "attn_out",
    **{f"attention.{part}_proj": f"attn_{part}" for part in "qkv"}, "attention.o_proj": "attn_out",
    **{f"attention.attention.{part}": f"attn_{part[0]}" for part in ("query", "key", "value")},
    "attention.output.dense": "attn_out",
    **{f"layer_scale{number}.lambda1": Bare(f"ls{number}.weight") for number in (1, 2)},
}  # fmt: skip
_UNUSED = dict.fromkeys(("input_conditioner", "summary_idxs"), Drop())


class _Radio(Converter[Vision]):
    layouts = "NVIDIA, transformers"
    resample = 3
    tower_defaults = TOWER_DEFAULTS
    names = (
        Names("vision_model.radio_model.model.patch_generator", "", _STEM)
        | Names("vision_model.embeddings", "", _STEM)
        | Names("vision_model.radio_model.model.blocks.{block}", "v.blk.{block}", _BLOCK)
        | Names("vision_model.encoder.layer.{block}", "v.blk.{block}", _BLOCK)
        | Names("vision_model.radio_model", "", _UNUSED)
        | Names("vision_model", "", _UNUSED)
        | Names("", "v", {"vision_projector.vision_final_layernorm": "post_ln", "vision_final_layernorm": "post_ln"})
        | Names("mlp1", "mm.model.mlp", {"0": "0", "1": "1", "3": "3"})
        | Names("vision_projector.mlp1", "mm.model.mlp", {"norm": "0", "linear1": "1", "linear2": "3"})
        | Names("multi_modal_projector", "mm.model.mlp", {"layer_norm": "0", "linear_1": "1", "linear_2": "3"})
    )
    required_section = "vision_config"

    def sizing(self) -> Mapping[str, Any]:
        """The keys that say how an image is resized."""
        raise NotImplementedError

    def hparams(self, config: Config) -> Vision:
        tower, processor = self.tower, self.processor
        tower.require("hidden_act", *GELUS)
        tower.require("use_swiglu_ffn", False)
        config.require("ps_version", "v2")
        if not self.holds("vision_model.encoder.layer.0.layer_scale1"):
            tower.require("layerscale_value", 1, why="the checkpoint holds no layer scales")
        mean, std = pixel_statistics(processor, "norm")
        return Vision.from_config(
            tower,
            processor,
            ffn=int(tower.integer("hidden_size") * tower.number("mlp_ratio")),
            activation=Activation.GELU,
            image_size=config.integer("force_image_size", default=512),
            output_width=text_width(config),
            keys={"projector.scale_factor": config.reciprocal("downsample_ratio", default=0.5), **self.sizing()},
            mean=mean,
            std=std,
        )

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        fuse_attention(tensors)
        tensors[_TABLE] = tensors[_TABLE].reshape(-1, hparams.width)

    def expected(self, config: Config) -> Mapping[str, bool]:
        """Only a model that predicts several tokens at once has a norm after its tower."""
        ahead = config.section("text_config", "llm_config").integer("num_nextn_predict_layers", default=0, minimum=0)
        biased = {"v.blk.{block}.attn_qkv.bias": self.tower.switch("qkv_bias", True)}
        return {} if config.reading.incomplete else {"v.post_ln.weight": bool(ahead), **biased}


@register(NANO_VL)
class NanoVl(_Radio):
    projector = "nemotron_v2_vl"
    square_input = True
    processor_defaults = CLIP_PIXELS | {"max_num_tiles": 12}

    def sizing(self) -> Mapping[str, Any]:
        most = self.processor.integer("max_num_tiles", maximum=MAX_TILES)
        return {MOST_TILES: most, THUMBNAIL: self.processor.switch("use_thumbnail", True)}

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        super().finish(tensors, hparams)
        tensors.pop(_VIDEO_KERNEL, None)
        table = tensors[_TABLE]
        tensors[_TABLE] = resize_table(table, isqrt(table.shape[0]), hparams.image_size // hparams.patch_size, True)


@register(OMNI)
class Omni(_Radio):
    projector = "nemotron_omni"
    processor_defaults = CLIP_PIXELS | {"min_num_patches": 1024, "max_num_patches": 13312, "max_model_len": 16384}

    def sizing(self) -> Mapping[str, Any]:
        processor, patch = self.processor, self.tower.side("patch_size")
        merge = self.config.reciprocal("downsample_ratio", default=0.5)
        processor.require("patch_size", patch, why=f"the tower's patches have a side of {patch}")
        processor.require("downsample_ratio", 1 / merge, why=f"the projector merges {merge}x{merge} patches")
        least, most = (processor.integer(f"{end}_num_patches", maximum=2**31 // patch**2 - 1) for end in ("min", "max"))
        most = max(min(most, (processor.integer("max_model_len") - 4) * merge**2), least)
        return limit_keys((least * patch**2, most * patch**2))
