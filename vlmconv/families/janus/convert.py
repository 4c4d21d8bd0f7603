"""The understanding side of Janus and Janus-Pro, in DeepSeek's layout and in transformers'."""

from typing import Any

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Activation, Vision, blocks_up_to, depth, text_width
from vlmconv.conversion.names import Bare, Drop, Names, Split
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor, full
from vlmconv.families.janus import JANUS
from vlmconv.families.shared.towers.siglip import CLIP_PIXELS, siglip_names

TOWER_DEFAULTS = {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 384,
    "patch_size": 16,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-6,
    "mlp_ratio": 4.0,
    "attention_bias": True,
    "use_qk_norm": False,
    "depth": 2,
}
#: DeepSeek's configs name the tower, and its code holds the sizes.
_SO400M = {"width": 1152, "stored_blocks": 27, "ffn": 4304, "patch_size": 14}
NAMED_TOWERS = {
    "siglip_large_patch16_384": {"width": 1024, "stored_blocks": 24, "ffn": 4096, "patch_size": 16},
    "siglip_so400m_patch14_384": _SO400M,
    "siglip_so400m_patch14_224": _SO400M,
}

ORIGINAL_NAMES = (
    Names("vision_model.vision_tower", "v", {
        "patch_embed.proj": "patch_embd", "pos_embed": Bare("position_embd.weight"),
        "norm": "post_ln", "attn_pool": Drop(),
    })
    | Names("vision_model.vision_tower.blocks.{block}", "v.blk.{block}", {
        "norm1": "ln1", "attn.qkv": Split("attn_q", "attn_k", "attn_v"), "attn.proj": "attn_out",
        "norm2": "ln2", "mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down",
    })
    | Names("aligner.layers", "mm", {"0": "0", "2": "1"})
)  # fmt: skip

TRANSFORMERS_NAMES = (
    siglip_names("vision_model")
    | Names("vision_model.encoder.layers.{block}", "v.blk.{block}", {"self_attn.projection_layer": "attn_out"})
    | Names("aligner", "mm", {"fc1": "0", "hidden_layers.0": "1"})
)

_TWO_LAYERS = "llama.cpp's aligner has two layers"


@register(JANUS)
class JanusPro(Converter[Vision]):
    projector = "janus_pro"
    layouts = "DeepSeek, transformers"
    resample = 3
    square_input = True
    tower_defaults = TOWER_DEFAULTS
    processor_defaults = CLIP_PIXELS
    required_section = "vision_config"

    @property
    def original(self) -> bool:
        return self.config.has("aligner_config")

    def choose_names(self, config: Config) -> Names:
        return ORIGINAL_NAMES if self.original else TRANSFORMERS_NAMES

    def hparams(self, config: Config) -> Vision:
        given = self._original(config) if self.original else self._transformers()
        width = text_width(config, "text_config", "language_config")
        return Vision.from_config(self.tower, self.processor, output_width=width, **given)

    def _transformers(self) -> dict[str, Any]:
        tower = self.tower
        tower.require("depth", 2, why=_TWO_LAYERS)
        tower.require("use_qk_norm", False)
        ffn = int(tower.integer("hidden_size") * tower.number("mlp_ratio"))
        return {"ffn": ffn, "blocks": depth(tower, "num_hidden_layers")}

    def _original(self, config: Config) -> dict[str, Any]:
        config.require("vision_config.cls", "CLIPVisionTower", why="llama.cpp runs only a single SigLIP tower")
        config.require("aligner_config.params.projector_type", "mlp_gelu")
        config.section("aligner_config.params").with_defaults({"depth": 1}).require("depth", 2, why=_TWO_LAYERS)
        tower = config.section("vision_config.params")
        if tower.has("pixel_mean") and tower.has("pixel_std"):
            tower.refuse("pixel_mean", "llama.cpp cannot normalize pixels a second time")
        sizes = tower.choice("model_name", NAMED_TOWERS, default="siglip_large_patch16_384")
        # The tower ends at this layer, and keeps its final norm. Its code reads 0 as all of them.
        layer = min(tower.index("select_layer", default=-2) or -1, sizes["stored_blocks"])
        return sizes | {
            "blocks": blocks_up_to(tower, "select_layer", layer, sizes["stored_blocks"]),
            "image_size": tower.side("image_size", default=336),
            "heads": 16,
            "eps": 1e-6,
            "activation": Activation.GELU,
        }

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        tensors["v.position_embd.weight"] = tensors["v.position_embd.weight"].reshape(-1, hparams.width)
        if not self.original and not self.tower.flag("attention_bias"):
            for name in (f"v.blk.{block}.attn_{part}.bias" for block in range(hparams.blocks) for part in "qkv"):
                if tensors.setdefault(name, zeros := full((hparams.width,), 0)) is not zeros:
                    self.tower.refuse("attention_bias", "the checkpoint holds such biases")
