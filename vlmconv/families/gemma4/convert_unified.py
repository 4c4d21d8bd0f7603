"""Gemma 4 Unified, which has no towers: patches and raw samples are projected straight into the text model."""

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Audio, Vision, text_width
from vlmconv.conversion.names import Bare, Names, Rule, Transposed
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.gemma4 import GEMMA4_UNIFIED
from vlmconv.families.gemma4.convert_common import NOMINAL_SIZE, Gemma4Images
from vlmconv.families.shared.towers.patches import channels_first
from vlmconv.projectors.graphs.gemma4a import FRAME

VISION_DEFAULTS = {"patch_size": 16, "pooling_kernel_size": 3, "mm_embed_dim": 3840, "rms_norm_eps": 1e-6}

_EMBEDDER: dict[str, str | Rule] = {
    "patch_ln1": "patch_norm.1",
    "patch_dense": "patch_embd",
    "patch_ln2": "patch_norm.2",
    "pos_embedding": Bare(Transposed("position_embd.weight", (1, 0, 2))),
    "pos_norm": "patch_norm.3",
}
_PROJECTION = {"embedding_projection": "input_projection"}


@register(GEMMA4_UNIFIED)
class Gemma4UnifiedVision(Gemma4Images):
    projector = "gemma4uv"
    layouts = "Google, transformers"
    tower_defaults = VISION_DEFAULTS
    names = (
        Names("vision_embedder", "v", _EMBEDDER)
        | Names("embed_vision", "mm", _PROJECTION)
        | Names("embed_vision", "v", _EMBEDDER)
        | Names("embed_vision.multimodal_embedder", "mm", _PROJECTION)
    )

    @property
    def cell(self) -> int:
        return self.tower.integer("patch_size") * self.tower.integer("pooling_kernel_size")

    def hparams(self, config: Config) -> Vision:
        embedder = self.tower
        embedder.require("model_patch_size", self.cell, why=f"patch_size times pooling_kernel_size is {self.cell}")
        return Vision.from_config(
            embedder,
            self.processor,
            width=embedder.integer("mm_embed_dim"),
            heads=0,
            blocks=0,
            ffn=0,
            eps=embedder.number("rms_norm_eps"),
            activation=None,
            image_size=NOMINAL_SIZE,
            output_width=text_width(config),
            keys=self.image_keys(embedder),
        )

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        for name in ("v.patch_norm.1.weight", "v.patch_norm.1.bias", "v.patch_embd.weight"):
            tensors[name] = channels_first(tensors[name], self.cell)


@register(GEMMA4_UNIFIED)
class Gemma4UnifiedAudio(Converter[Audio]):
    projector = "gemma4ua"
    encoder = "audio"
    layouts = "Google, transformers"
    names = Names("embed_audio", "mm.a", _PROJECTION)
    required_section = "audio_config"

    def hparams(self, config: Config) -> Audio:
        config.require("audio_config.audio_embed_dim", FRAME)
        config.require("audio_config.rms_norm_eps", 1e-6)
        self.processor.require("audio_samples_per_token", FRAME)
        self.processor.require("sampling_rate", 16_000)
        return Audio(width=FRAME, heads=0, blocks=0, ffn=0, eps=1e-6, mel_bins=FRAME, output_width=text_width(config))
