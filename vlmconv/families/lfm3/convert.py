"""LFM3's two towers. What generates speech is left out."""

from collections.abc import Mapping

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import GELUS, Activation, Audio, Vision, depth, text_width
from vlmconv.conversion.names import Changed, Drop, Names, Table
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor, full
from vlmconv.families.lfm3 import LFM3_AUDIO, LFM3_OMNI, LFM3_VL, TOKEN_LIMIT
from vlmconv.families.shared.towers.conformer import as_matrix, per_plane
from vlmconv.families.shared.towers.pixel_limits import (
    limit_keys,
    pixel_limits,
    require_cells,
    size_defaults,
    video_keys,
)
from vlmconv.families.shared.towers.qwen import NOMINAL_SIZE, cut_patch_kernel
from vlmconv.families.shared.towers.siglip import CLIP_PIXELS
from vlmconv.projectors.graphs.lfm2a import SHRINK
from vlmconv.projectors.graphs.lfm3 import FILTERS, FRAME, MOST_CELLS
from vlmconv.projectors.graphs.whisper import HOP

VISION_DEFAULTS = {
    "hidden_size": 1024,
    "intermediate_size": 2560,
    "num_hidden_layers": 14,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "patch_size": 16,
    "norm_eps": 1e-5,
}
_THETA = 1_000_000
_BLOCK = {
    "operator_norm": "ln1",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in ("q", "k", "v", "out")},
    **{f"self_attn.{name}_{norm}": f"attn_{name}_norm" for name in "qk" for norm in ("norm", "layernorm")},
    "ffn_norm": "ln2",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w2": "ffn_down",
    "feed_forward.w3": "ffn_up",
}
_FRONT_END = {
    "sampling_rate": 16_000,
    "n_fft": FRAME,
    "win_length": FRAME,
    "hop_length": HOP,
    "log_floor": -12,
    "normalization_offset": 4,
    "normalization_divisor": 4,
    "encoder_stride": SHRINK,
}


def _require_rotary(config: Config) -> None:
    for section in ("", "rope_parameters.", "rope_parameters.full_attention.", "rope_parameters.sliding_attention."):
        config.require(f"{section}rope_theta", _THETA)
        config.require(f"{section}rope_type", "axial", "default")


@register(LFM3_VL)
class Lfm3Vision(Converter[Vision]):
    projector = "lfm3vl"
    layouts = "Liquid AI, transformers"
    tower_defaults = VISION_DEFAULTS
    processor_defaults = CLIP_PIXELS | size_defaults(56**2, 1280 * 28**2) | {"resample": 3}
    names = (
        Names("vision_tower", "v", {"patchifier": "patch_embd", "patch_embed": "patch_embd"})
        | Names("vision_tower", "v", {"embedding_norm": "embedding_norm"})
        | Names("vision_tower.layers.{block}", "v.blk.{block}", _BLOCK | {
            "conv.in_proj": "conv2d_in_proj", "conv.spatial_conv": "conv2d_spatial", "conv.out_proj": "conv2d_out_proj",
        })
        | Names("multi_modal_projector", "mm", {"layer_norm": "input_norm", "linear_1": "0", "linear_2": "2"})
    )  # fmt: skip

    def hparams(self, config: Config) -> Vision:
        tower, processor = self.tower, self.processor
        config.require("projector_hidden_act", *GELUS)
        config.require("projector_layer_norm_eps", 1e-6)
        config.require("downsample_factor", 2)
        _require_rotary(tower)
        tower.require_each({"spatial_merge_size": 2, "temporal_patch_size": 2, "in_channels": 3})
        patch, limits = tower.side("patch_size"), pixel_limits(processor)
        require_cells(processor, patch)
        if (algorithm := FILTERS.get(processor.integer("resample", minimum=0))) is None:
            processor.require("resample", *FILTERS)
        if (cells := limits[1] // (2 * patch) ** 2) > MOST_CELLS:
            self.warn_of(
                TOKEN_LIMIT.detailed(cure=f"For the processor's limit, run it with --image-max-tokens {cells}")
            )
        keys = {
            "attention.head_count_kv": tower.integer("num_key_value_heads"),
            "spatial_merge_size": 2,
            "image_resize_algo": algorithm or "",
            **limit_keys(limits),
            **video_keys(self.job, (4096, 25_165_824), all_frames=True),
        }
        return Vision.from_config(
            tower,
            processor,
            eps=tower.number("norm_eps"),
            activation=Activation.SILU,
            image_size=NOMINAL_SIZE,
            output_width=text_width(config),
            keys=keys,
        )

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        patch = hparams.patch_size
        tensors["v.patch_embd.weight"] = tensors["v.patch_embd.weight"].reshape(hparams.width, 3, 2, patch, patch)
        cut_patch_kernel(tensors)
        if not self.config.switch("projector_bias", True):
            for layer in ("mm.0", "mm.2"):
                if f"{layer}.bias" in tensors:
                    self.config.refuse("projector_bias", "the checkpoint holds such biases")
                tensors[f"{layer}.bias"] = full(tensors[f"{layer}.weight"].shape[:1], 0)


def _audio_names(stem: str, backbone: str, projector: Mapping[str, str]) -> Names:
    layers = {"conv_in": 0, "conv_mid": 2, "lin_mid": 3, "conv_end": 5, "lin_end": 6}
    convolution: Table = {
        "conv.in_proj": "conv_pw1",
        "conv.conv": Changed("conv_dw", as_matrix),
        "conv.out_proj": "conv_pw2",
    }
    return (
        Names(stem, "a", {name: Changed(f"conv1d.{index}", per_plane) for name, index in layers.items()})
        | Names(stem, "a", {"lin_out": Changed("pre_encode.out", as_matrix)})
        | Names(backbone, "a", {"embedding_norm": "post_ln", "embed_tokens": Drop()})
        | Names(f"{backbone}.layers.{{block}}", "a.blk.{block}", {**_BLOCK, **convolution})
        | Names("", "mm.a.mlp", projector)
    )


_NEWER_PROJECTOR = {"audio_projector.layer_norm": "0", "audio_projector.linear_1": "1", "audio_projector.linear_2": "3"}


@register(LFM3_AUDIO)
class Lfm3Audio(Converter[Audio]):
    projector = "lfm3a"
    encoder = "audio"
    layouts = "Liquid AI, transformers"
    tower_sections = ("audio_encoder_config", "encoder")

    def choose_names(self, config: Config) -> Names:
        if self.holds("audio_encoder."):
            return _audio_names("audio_encoder.downsample", "audio_encoder.lfm", _NEWER_PROJECTOR)
        return _audio_names("encoder.downsample", "encoder.lfm.lfm", {"mlp.model.{layer}": "{layer}"})

    def hparams(self, config: Config) -> Audio:
        tower, backbone = self.tower, self.tower.section("lfm" if self.tower.has("lfm") else "text_config")
        _require_rotary(backbone)
        self.processor.require_each(_FRONT_END)
        if self.holds("depth"):
            self.findings.note("left out what generates speech; llama.cpp's own converter writes that too")
        window = (tower if tower.has("sliding_window") else backbone).integer("sliding_window", default=32)
        return Audio(
            width=backbone.integer("hidden_size"),
            heads=backbone.integer("num_attention_heads"),
            blocks=depth(backbone, "num_hidden_layers"),
            # The config gives this width only through a chain of optional roundings.
            ffn=self.take(*self.names_in_use.sources("a.blk.0.ffn_up.weight")).shape[0],
            eps=backbone.number("norm_eps", default=1e-5),
            mel_bins=tower.integer("num_mel_bins", "dim_in", default=128),
            output_width=text_width(config, "text_config", "lfm"),
            keys={"attention.head_count_kv": backbone.integer("num_key_value_heads"), "window_size": window},
        )


@register(LFM3_OMNI)
class OmniVision(Lfm3Vision):
    pass


@register(LFM3_OMNI)
class OmniAudio(Lfm3Audio):
    pass
