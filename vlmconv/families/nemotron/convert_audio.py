"""Nemotron's Parakeet encoder."""

import math

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Audio, depth, text_width
from vlmconv.conversion.names import Bare, Changed, Drop, Names, Table
from vlmconv.conversion.workarounds import Workaround
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor, full
from vlmconv.families.nemotron import AUDIO_MARKERS, LAST_FRAME, NANO_VL, OMNI
from vlmconv.families.shared.towers.conformer import SHARED_BLOCK, per_plane
from vlmconv.families.shared.towers.spectrogram import require_extractor, spectrogram_tables
from vlmconv.mmproj.metadata import Value
from vlmconv.projectors.graphs.lfm2a import SHRINK
from vlmconv.projectors.graphs.nemotron import VISION_PROJECTOR
from vlmconv.projectors.graphs.whisper import MAX_MEL_BINS

AUDIO_DEFAULTS = {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "intermediate_size": 4096,
    "conv_kernel_size": 9,
    "num_mel_bins": 80,
}
_FIXED = {
    "hidden_act": "silu",
    "subsampler_hidden_act": "relu",
    "subsampling_factor": SHRINK,
    "subsampling_conv_stride": 2,
    "scale_input": False,
    "sampling_rate": 16_000,
}
_SECTIONS = ("audio_config", "sound_config")

EPSILONS = Workaround(
    "parakeet-epsilons",
    "put the audio encoder's epsilons into its weights, because llama.cpp has none in the batch norms and a tenth of "
    "the projector's",
)

_BLOCK: Table = {
    **SHARED_BLOCK,
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    "self_attn.o_proj": "attn_out",
    "self_attn.relative_k_proj": "linear_pos",
    **{f"self_attn.bias_{side}": Bare(f"pos_bias_{side}") for side in "uv"},
    "conv.norm": "conv_norm",
    **{f"conv.norm.running_{moment}": Bare(f"conv_norm_{moment}") for moment in ("mean", "var")},
    "conv.norm.num_batches_tracked": Drop(),
}


def _encoder_names(root: str) -> Names:
    return Names(f"{root}.layers.{{block}}", "a.blk.{block}", _BLOCK) | Names(root, "a", {
        "subsampling.layers.{layer}": Changed("conv1d.{layer}", per_plane), "subsampling.linear": "pre_encode.out",
        "feature_extractor": Drop(),  # The model's processor computes its own filters.
    })  # fmt: skip


class _Parakeet(Converter[Audio]):
    projector = "parakeet"
    encoder = "audio"
    layouts = "NVIDIA, transformers"
    tower_sections = _SECTIONS
    tower_defaults = AUDIO_DEFAULTS
    names = (
        _encoder_names("sound_encoder.encoder")
        | _encoder_names("audio_tower")
        | Names("sound_projection", "mm.a", {"norm": "norm_pre", "linear1": "mlp.1", "linear2": "mlp.2"})
        | Names("embed_audio", "mm.a", {"layer_norm": "norm_pre", "linear_1": "mlp.1", "linear_2": "mlp.2"})
    )

    @classmethod
    def accepts(cls, config: Config) -> bool:
        return config.has(*_SECTIONS)

    def hparams(self, config: Config) -> Audio:
        tower = self.tower
        tower.require_each(_FIXED)
        for key in ("attention_bias", "convolution_bias", "projection_bias"):
            tower.require(key, False)
        require_extractor(self.processor)
        self.warn_of(LAST_FRAME)
        self.warn_of(AUDIO_MARKERS)
        return Audio(
            width=tower.integer("hidden_size"),
            heads=tower.integer("num_attention_heads"),
            blocks=depth(tower, "num_hidden_layers"),
            ffn=tower.integer("intermediate_size"),
            eps=1e-5,
            mel_bins=tower.integer("num_mel_bins", maximum=MAX_MEL_BINS),
            output_width=text_width(config),
            keys={"subsampling_factor": SHRINK, "conv_kernel_size": tower.integer("conv_kernel_size")},
        )

    def finish(self, tensors: dict[str, Tensor], hparams: Audio) -> None:
        tensors.update(spectrogram_tables(hparams.mel_bins))
        if "vision" not in self.job.embedding_widths and not self.findings.problems:
            tensors.update(dict.fromkeys(VISION_PROJECTOR, full((1,), 0)))

    def rewrite(self, tensors: dict[str, Tensor], metadata: dict[str, Value], hparams: Audio) -> None:
        """An RMS norm with a tenth of the epsilon gives the same for an input with a tenth of the square."""
        for block in range(hparams.blocks):
            tensors[f"a.blk.{block}.conv_norm_var"] = tensors[f"a.blk.{block}.conv_norm_var"].add(1e-5)
        for name in (f"a.blk.{hparams.blocks - 1}.ln2.{part}" for part in ("weight", "bias")):
            tensors[name] = tensors[name].scale(math.sqrt(0.1))
        self.apply(EPSILONS)


@register(NANO_VL)
class NanoVlAudio(_Parakeet):
    pass


@register(OMNI)
class OmniAudio(_Parakeet):
    pass
