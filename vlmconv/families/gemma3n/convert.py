"""Gemma 3n's tower. The file keeps timm's names."""

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Vision, pixel_statistics, text_width
from vlmconv.conversion.names import Bare, Changed, Drop, Names, Table
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.families.gemma3n import GEMMA3N, NO_AUDIO
from vlmconv.families.shared.towers.conformer import per_plane
from vlmconv.families.shared.towers.siglip import SIGLIP_PIXELS
from vlmconv.projectors.graphs.gemma3nv import ROWS

_MODULES = (
    *("conv_exp", "bn1", "conv_pwl", "bn2", "norm", "attn.query.proj", "attn.output.proj"),
    *(f"{layer}.{part}" for layer in ("dw_start", "pw_exp", "dw_mid", "pw_proj") for part in ("conv", "bn")),
    *(f"attn.{layer}.{part}" for layer in ("key", "value") for part in ("down_conv", "norm", "proj")),
)
_BLOCK: Table = {
    **{name: name for name in _MODULES},
    "layer_scale.gamma": Bare(Changed("layer_scale.gamma", per_plane)),
}


@register(GEMMA3N)
class Gemma3n(Converter[Vision]):
    projector = "gemma3nv"
    resample = 2
    processor_defaults = SIGLIP_PIXELS
    names = (
        Names("vision_tower.timm_model.blocks.{stage}.{index}", "v.blk.{stage}.{index}", _BLOCK)
        | Names("vision_tower.timm_model.msfa.ffn", "v.msfa.ffn", _BLOCK)
        | Names("vision_tower.timm_model", "v", {
            "conv_stem.conv": Changed("conv_stem.conv", per_plane), "conv_stem.bn": "conv_stem.bn",
            "msfa.norm": "msfa.norm",
        })
        | Names("embed_vision", "mm", {
            "soft_embedding_norm": "soft_emb_norm", "embedding_projection": "input_projection",
            "embedding": Drop(), "hard_embedding_norm": Drop(),  # They embed tokens of the prompt.
        })
    )  # fmt: skip
    required_section = "vision_config"

    def hparams(self, config: Config) -> Vision:
        tower = self.tower
        tower.require("architecture", "mobilenetv5_300m_enc")
        tower.require("rms_norm_eps", 1e-6)
        config.require("vision_soft_tokens_per_image", ROWS)
        changes = tower.get("model_args") or {}
        if not isinstance(changes, dict) or changes.keys() - {"channel_multiplier"}:
            tower.refuse("model_args", "llama.cpp fixes all of the tower but its channel_multiplier")
        if (side := self.processor.side("size")) % ROWS:
            self.processor.refuse("size", f"llama.cpp takes only multiples of {ROWS}")
        if self.holds("audio_tower."):
            self.warn_of(NO_AUDIO)
        mean, std = pixel_statistics(self.processor)
        return Vision(
            width=tower.integer("hidden_size", default=2048),
            heads=1,
            blocks=0,
            ffn=0,
            eps=1e-6,
            image_size=side,
            patch_size=max(side // ROWS, 1),
            mean=mean,
            std=std,
            output_width=text_width(config),
        )
