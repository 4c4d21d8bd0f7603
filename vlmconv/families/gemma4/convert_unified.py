"""Gemma 4 Unified, which has no towers: patches and raw samples are projected straight into the text model."""

from vlmconv.config import Config
from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Audio, Vision, text_width
from vlmconv.conversion.names import Bare, Names, Rule
from vlmconv.conversion.registry import register
from vlmconv.families.gemma4.convert_common import NOMINAL_SIZE, Gemma4Images
from vlmconv.families.shared.towers.patches import channels_first
from vlmconv.mmproj.graphs.gemma4a import FRAME
from vlmconv.tensor import Tensor

VISION_DEFAULTS = {"patch_size": 16, "pooling_kernel_size": 3, "mm_embed_dim": 3840, "rms_norm_eps": 1e-6}

_EMBEDDER: dict[str, str | Rule] = {
    "patch_ln1": "patch_norm.1",
    "patch_dense": "patch_embd",
    "patch_ln2": "patch_norm.2",
    "pos_embedding": Bare("position_embd.weight"),
    "pos_norm": "patch_norm.3",
}
_PROJECTION = {"embedding_projection": "input_projection"}

_registered = register(
    "Gemma4UnifiedForConditionalGeneration", model_types=["gemma4_unified"], examples=["google/gemma-4-12B-it"]
)


@_registered
class Gemma4UnifiedVision(Gemma4Images):
    family = "Gemma 4 Unified"
    projector = "gemma4uv"
    layouts = "Google, transformers"
    names = (
        Names("vision_embedder", "v", _EMBEDDER)
        | Names("embed_vision", "mm", _PROJECTION)
        | Names("embed_vision", "v", _EMBEDDER)
        | Names("embed_vision.multimodal_embedder", "mm", _PROJECTION)
    )

    def hparams(self, config: Config) -> Vision:
        embedder = config.section("vision_config").with_defaults(VISION_DEFAULTS)
        self.cell = embedder.integer("patch_size") * embedder.integer("pooling_kernel_size")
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
        tensors["v.position_embd.weight"] = tensors["v.position_embd.weight"].permute(1, 0, 2)


@_registered
class Gemma4UnifiedAudio(Converter[Audio]):
    family = "Gemma 4 Unified"
    projector = "gemma4ua"
    encoder = "audio"
    layouts = "Google, transformers"
    names = Names("embed_audio", "mm.a", _PROJECTION)

    @classmethod
    def accepts(cls, config: Config) -> bool:
        return config.has("audio_config")

    def hparams(self, config: Config) -> Audio:
        config.require("audio_config.audio_embed_dim", FRAME)
        config.require("audio_config.rms_norm_eps", 1e-6)
        self.processor.require("audio_samples_per_token", FRAME)
        self.processor.require("sampling_rate", 16_000)
        return Audio(width=FRAME, heads=0, blocks=0, ffn=0, eps=1e-6, mel_bins=FRAME, output_width=text_width(config))
