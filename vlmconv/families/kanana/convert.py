"""Kanana-1.5-V."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from math import isqrt

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Vision, blocks_up_to, text_width
from vlmconv.conversion.names import Bare, Drop, Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.kanana import KANANA_V
from vlmconv.families.shared.towers.pixel_limits import limit_keys
from vlmconv.families.shared.towers.pytorch import activation_name, fixed
from vlmconv.families.shared.towers.qwen import (
    QWEN2_DEFAULTS,
    cut_patch_kernel,
    qwen2_sizes,
    qwen_names,
    require_rotary,
)
from vlmconv.families.shared.towers.siglip import CLIP_PIXELS
from vlmconv.projectors.graphs.kanana import HIDDEN, MAX_DEPTH, MERGE, READOUT_DEPTH, STAGE_DEPTH, TABLE
from vlmconv.projectors.graphs.pytorch import ACTIVATION

#: What Kakao's code takes for absent keys of `projector_config`.
PROJECTOR_DEFAULTS = {
    "depth": 2,
    "feature_layer_index": -1,
    "hidden_size": 1024,
    "merge_size": 2,
    "mlp_depth": 2,
    "output_hidden_size": 2048,
    "pos_emb": True,
    "pos_emb_size": 576,
    "prenorm": False,
}

#: The model makes `eos_tokens` if its config asks for them, but never reads them.
_STEM = Names("abstractor", "", {"pos_emb": Bare(TABLE), "prenorm": "mm.input_norm", "eos_tokens": Drop()})
_BOTTLENECK = {
    "conv1.conv": "in", "conv1.bn": "in_norm", "conv2.conv": "depthwise", "conv2.bn": "depthwise_norm",
    "se.fc1": "squeeze", "se.fc2": "excite", "conv3.conv": "out", "conv3.bn": "out_norm",
    "downsample.conv": "skip", "downsample.bn": "skip_norm",
}  # fmt: skip


@register(KANANA_V)
class KananaV(Converter[Vision]):
    projector = "kanana_v"
    layouts = "Kakao"
    processor_defaults = {**CLIP_PIXELS, "min_pixels": 56**2, "max_pixels": 1280 * 28**2, "merge_size": 2}
    tower_defaults = QWEN2_DEFAULTS
    names = qwen_names("vision_model", fused=True) | _STEM

    @cached_property
    def abstractor(self) -> Config:
        return self.config.section("projector_config").with_defaults(PROJECTOR_DEFAULTS)

    @cached_property
    def depths(self) -> dict[str, int]:
        return {
            STAGE_DEPTH: self.abstractor.integer("depth", maximum=MAX_DEPTH),
            READOUT_DEPTH: self.abstractor.integer("mlp_depth", maximum=MAX_DEPTH),
        }

    def choose_names(self, config: Config) -> Names:
        readout = {str(2 * layer): str(layer) for layer in range(self.depths[READOUT_DEPTH])}
        names = self.names | Names("abstractor.readout", "mm.readout", readout)
        for stage in range(2):
            for block in range(self.depths[STAGE_DEPTH]):
                names |= Names(f"abstractor.net.{2 * stage}.b{block + 1}", f"mm.stage.{stage}.{block}", _BOTTLENECK)
        return names

    def hparams(self, config: Config) -> Vision:
        tower, abstractor = self.tower, self.abstractor
        sizes, merge = qwen2_sizes(tower), tower.integer("spatial_merge_size", default=2)
        stored, layer = int(sizes.pop("blocks")), abstractor.index("feature_layer_index")
        output = abstractor.integer("output_hidden_size")
        if (text := text_width(config)) not in (None, output):
            abstractor.refuse("output_hidden_size", f"the text model's width is {text}")
        self._require(tower, merge)
        return Vision.from_config(
            tower,
            self.processor,
            **sizes,
            blocks=blocks_up_to(abstractor, "feature_layer_index", layer, stored),
            stored_blocks=stored,
            activation=None,
            output_width=output,
            keys={
                ACTIVATION: activation_name(tower, "hidden_act"),
                MERGE: merge,
                HIDDEN: abstractor.integer("hidden_size"),
                **self.depths,
                **limit_keys((self.processor.integer("min_pixels"), self.processor.integer("max_pixels"))),
            },
        )

    def _require(self, tower: Config, merge: int) -> None:
        require_rotary(tower)
        fixed(self.abstractor, "projector_type", "dynamic-c-abs")
        fixed(self.processor, "do_resize", True)
        for section in (tower, self.processor):
            fixed(section, "temporal_patch_size", 2)
        for section in (self.abstractor, self.processor):
            section.require("merge_size", merge, why=f"the tower's spatial_merge_size is {merge}")
        patch = tower.side("patch_size")
        self.processor.require("patch_size", patch, why=f"the tower's patches have a side of {patch}")

    def split_tensor(self, tensor: Tensor, targets: tuple[str, ...], hparams: Vision) -> Iterable[tuple[str, Tensor]]:
        """A 1x1 convolution is stored as the matrix that it is, which can be quantized."""
        if targets[0].startswith("mm.stage.") and tensor.shape[2:] == (1, 1):
            tensor = tensor.reshape(*tensor.shape[:2])
        return super().split_tensor(tensor, targets, hparams)

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        cut_patch_kernel(tensors)
        if TABLE in tensors:
            tensors[TABLE] = self._without_class_token(tensors[TABLE], hparams.width)

    def _without_class_token(self, table: Tensor, width: int) -> Tensor:
        """Older checkpoints start the table with a row for a class token, which the tower does not have."""
        rows = self.abstractor.integer("pos_emb_size")
        if isqrt(rows) ** 2 != rows:
            self.abstractor.refuse("pos_emb_size", "the positions must make a square grid")
        if table.shape[-2:] not in ((rows, width), (rows + 1, width)):
            raise table.misfit(f"the config implies {rows} positions of width {width}")
        return table.reshape(*table.shape[-2:]).slice(table.shape[-2] - rows, table.shape[-2])

    def expected(self, config: Config) -> Mapping[str, bool]:
        norm = dict.fromkeys(("mm.input_norm.weight", "mm.input_norm.bias"), self.abstractor.flag("prenorm"))
        return {TABLE: self.abstractor.flag("pos_emb"), **norm}
