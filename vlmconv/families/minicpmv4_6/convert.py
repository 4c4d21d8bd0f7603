"""MiniCPM-V 4.6 and 4.7 and MiniCPM-OCR, which have two mergers in place of the resampler."""

from functools import cached_property

from vlmconv.conversion.hparams import Vision, text_width
from vlmconv.conversion.names import Names
from vlmconv.conversion.workarounds import Workaround
from vlmconv.core.config import Config
from vlmconv.core.errors import SourceError
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor, concat
from vlmconv.core.text import quoted
from vlmconv.families.minicpmv4_6 import (
    COARSER_SIZES,
    IMAGE_NUMBERS,
    MINICPM_OCR,
    MINICPM_V46,
    MINICPM_V47,
    SMALL_VIEWS,
)
from vlmconv.families.shared.towers.navit import SLICING_DEFAULTS, SlicedSiglip
from vlmconv.families.shared.towers.siglip import BLOCK, SIGLIP_DEFAULTS, SIGLIP_PIXELS, siglip_names
from vlmconv.mmproj.metadata import Value, i32s, string, u32
from vlmconv.projectors.graphs.minicpmv4_6 import SEPARATORS

OCR_SIZING = Workaround(
    "minicpm-4x-as-ocr-type",
    "wrote the projector type of MiniCPM-OCR, under which llama.cpp sizes 4x views as the model's processor does",
)

MODEL_DEFAULTS = {"insert_layer_id": 6, "downsample_mode": "16x"}

_SCALES = {"16x": 4, "4x": 2}
_INNER_MERGER = "vision_tower.vit_merger"
_SEPARATOR_KEYS = ("image_end_id", "slice_start_id", "slice_end_id", "newline_id")


@register(MINICPM_V46)
class MiniCPMV46(SlicedSiglip):
    projector = "minicpmv4_6"
    processor_defaults = SLICING_DEFAULTS | SIGLIP_PIXELS
    tower_defaults = SIGLIP_DEFAULTS
    model_defaults = MODEL_DEFAULTS
    names = (
        siglip_names("vision_tower")
        | Names(_INNER_MERGER, "v.vit_merger", {
            **{name: target for name, target in BLOCK.items() if name.startswith("self_attn.")},
            "layer_norm1": "ln1", "pre_norm": "ds_ln", "linear_1": "ds_ffn_up", "linear_2": "ds_ffn_down",
        })
        | Names("merger.mlp.0", "mm", {"pre_norm": "input_norm", "linear_1": "up", "linear_2": "down"})
    )  # fmt: skip

    @cached_property
    def scale(self) -> int:
        """The model and its processor each state the mode; either may leave it to the other."""
        config, key = self.config, "downsample_mode"
        source = self.processor if self.processor.has(key) and not config.has(key) else config
        scale = source.with_defaults(self.model_defaults).choice(key, _SCALES)
        if config.has(key):
            why = f"config.json says {quoted(config.get(key))}; choose with --set {key}=16x or 4x"
            self.processor.require(key, config.get(key), why=why)
        return scale

    def filter_tensor(self, name: str, hparams: Vision) -> bool:
        idle = self.scale == 2 and name.startswith(f"{_INNER_MERGER}.")
        return not idle and super().filter_tensor(name, hparams)

    def hparams(self, config: Config) -> Vision:
        config = config.with_defaults(self.model_defaults)
        tower = self.tower
        tower.require("window_kernel_size", [2, 2])
        config.require("merge_kernel_size", [2, 2])
        config.require("merger_times", 1)
        if not self.processor.switch("use_image_id", True):
            self.warn_of(IMAGE_NUMBERS)
        keys = {
            "projector.scale_factor": u32(self.scale),
            "wa_layer_indexes": i32s([config.integer("insert_layer_id", minimum=0)]),
        }
        return self.sliced_vision(tower, keys, output_width=text_width(config))

    def rewrite(self, tensors: dict[str, Tensor], metadata: dict[str, Value], hparams: Vision) -> None:
        if self.scale == 4 or self.projector == MiniCPMOcr.projector:
            return
        if self.projector == "minicpmv4_6" and self.job.runtime == "current":
            metadata["clip.projector_type"] = string(MiniCPMOcr.projector)
            self.apply(OCR_SIZING)
        else:
            self.warn_of(COARSER_SIZES)


@register(MINICPM_OCR)
class MiniCPMOcr(MiniCPMV46):
    projector = "minicpm_ocr_1_0"
    model_defaults = MODEL_DEFAULTS | {"downsample_mode": "4x"}

    def hparams(self, config: Config) -> Vision:
        if self.processor.text("small_image_upsize", default="always") != "always":
            self.warn_of(SMALL_VIEWS)
        return super().hparams(config)


@register(MINICPM_V47)
class MiniCPMV47(MiniCPMV46):
    projector = "minicpmv4_7"

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        table = self.take("embed_tokens.weight")
        rows = map(self._token_id, SEPARATORS, _SEPARATOR_KEYS)
        tensors["v.tok_embd_sep"] = concat([table.slice(row, row + 1) for row in rows])

    def _token_id(self, token: str, key: str) -> int:
        if self.config.has(key):
            return self.config.integer(key, minimum=0)
        if (found := self.job.checkpoint.token_id(token)) is not None:
            return found
        raise SourceError(
            f"neither config.json nor a tokenizer file has the id of {quoted(token)}. Supply it with "
            f"--set {key}=NUMBER, or name the original model with --base"
        )
