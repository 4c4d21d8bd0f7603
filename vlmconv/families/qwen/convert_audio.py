"""Qwen2-Audio, Qwen3-ASR, and the audio encoders of Qwen2.5-Omni and Qwen3-Omni."""

from dataclasses import replace
from functools import cached_property

from vlmconv.conversion.hparams import Audio, text_width
from vlmconv.conversion.names import Drop, Names
from vlmconv.conversion.rewrites.windows import WINDOWS, mask_windows
from vlmconv.conversion.workarounds import Workaround
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.qwen import AUDIO_WINDOW, QWEN2_AUDIO, QWEN3_ASR, QWEN3_OMNI, QWEN25_OMNI
from vlmconv.families.shared.towers.qwen import thinker
from vlmconv.families.shared.towers.whisper import (
    LARGE_DEFAULTS,
    WhisperConverter,
    block_names,
    sinusoids,
    whisper_names,
)
from vlmconv.mmproj.metadata import Value, u32
from vlmconv.projectors.graphs.qwen3a import ATTENDED_FRAMES, SHORTEST_SOUND, STEM_FRAMES
from vlmconv.projectors.graphs.whisper import CHUNK_SECONDS, LONGEST_SOUND, POSITIONS, TABLE

EMBEDDINGS_PADDED = Workaround(
    "audio-rows-padded-for-deepstack",
    "padded the audio embeddings with zeros to the width of an image's, because llama.cpp takes one width for both",
)


@register(QWEN2_AUDIO)
class Qwen2Audio(WhisperConverter):
    projector = "qwen2a"
    names = whisper_names("audio_tower") | Names("multi_modal_projector", "mm.a", {"linear": "fc"})

    def hparams(self, config: Config) -> Audio:
        config.require("audio_config.max_source_positions", POSITIONS)
        return self.audio(output_width=text_width(config))


class _ThinkerAudio(WhisperConverter):
    """An encoder that lies in a thinker, holds its projector, and computes its position table."""

    layouts = "whole model, thinker only"

    @classmethod
    def accepts(cls, config: Config) -> bool:
        return thinker(config).has("audio_config")

    @cached_property
    def tower(self) -> Config:
        return thinker(self.config).section("audio_config").with_defaults(self.tower_defaults)

    def hparams(self, config: Config) -> Audio:
        return self.audio(output_width=text_width(thinker(config)))

    def finish(self, tensors: dict[str, Tensor], hparams: Audio) -> None:
        tensors[TABLE] = sinusoids(hparams.width)


@register(QWEN25_OMNI)
class Qwen25OmniAudio(_ThinkerAudio):
    projector = "qwen2a"
    names = block_names("audio_tower") | Names("audio_tower", "", {
        "conv1": "a.conv1d.1", "conv2": "a.conv1d.2", "ln_post": "a.post_ln", "proj": "mm.a.fc",
        "audio_bos_eos_token": Drop(),  # The model never reads it.
    })  # fmt: skip

    def hparams(self, config: Config) -> Audio:
        seconds = self.processor.integer("chunk_length", default=CHUNK_SECONDS)
        return replace(super().hparams(config), keys={LONGEST_SOUND: u32(seconds)})

    def rewrite(self, tensors: dict[str, Tensor], metadata: dict[str, Value], hparams: Audio) -> None:
        """llama.cpp cuts audio into chunks first, so windows can be masked only if a chunk holds a whole number."""
        window = self.tower.integer("n_window", default=100)
        if window == POSITIONS or self.findings.problems:
            return
        if POSITIONS % window or not WINDOWS.suits(self.job.runtime):
            self.warn_of(AUDIO_WINDOW)
            return
        mask_windows(tensors, metadata, hparams, window)
        self.apply(WINDOWS)


@register(QWEN3_OMNI)
class Qwen3OmniAudio(_ThinkerAudio):
    projector = "qwen3a"
    names = block_names("audio_tower") | Names("audio_tower", "", {
        "conv2d1": "a.conv2d.1", "conv2d2": "a.conv2d.2", "conv2d3": "a.conv2d.3", "conv_out": "a.conv_out",
        "ln_post": "a.post_ln", "proj1": "mm.a.mlp.1", "proj2": "mm.a.mlp.2",
    })  # fmt: skip

    def hparams(self, config: Config) -> Audio:
        self.tower.require("n_window", STEM_FRAMES // 2)
        self.tower.require("n_window_infer", ATTENDED_FRAMES)
        return super().hparams(config)

    def rewrite(self, tensors: dict[str, Tensor], metadata: dict[str, Value], hparams: Audio) -> None:
        """The text model adds the rest of an embedding to its first layers, so zeros there change nothing."""
        if (width := self.job.embedding_widths.get("vision", 0)) > tensors["mm.a.mlp.2.bias"].size:
            for name in ("mm.a.mlp.2.weight", "mm.a.mlp.2.bias"):
                tensors[name] = tensors[name].pad_first(width)
            metadata["clip.audio.projection_dim"] = u32(width)
            self.apply(EMBEDDINGS_PADDED)


@register(QWEN3_ASR)
class Qwen3ASR(Qwen3OmniAudio):
    layouts = "Qwen, transformers"
    tower_defaults = LARGE_DEFAULTS | {
        "d_model": 1024,
        "encoder_attention_heads": 16,
        "encoder_layers": 24,
        "encoder_ffn_dim": 4096,
    }
    names = Qwen3OmniAudio.names | Names("multi_modal_projector", "mm.a.mlp", {"linear_1": "1", "linear_2": "2"})

    def hparams(self, config: Config) -> Audio:
        shortest = self.processor.integer("min_length", default=8000, minimum=0)
        return replace(super().hparams(config), keys={SHORTEST_SOUND: u32(shortest)})
