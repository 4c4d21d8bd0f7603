"""The vision encoders of Qwen2-VL and its successors, and of the Omni models."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from math import isqrt
from typing import Any, ClassVar

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Vision, depth
from vlmconv.conversion.names import Drop, Names
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.qwen import (
    DECISION_FILE,
    DECISION_LIMITS,
    QWEN2_VL,
    QWEN3_OMNI,
    QWEN3_VL,
    QWEN4,
    QWEN25_OMNI,
    QWEN25_VL,
    QWEN35,
)
from vlmconv.families.shared.towers.pixel_limits import (
    limit_keys,
    pixel_limits,
    require_cells,
    size_defaults,
    video_keys,
)
from vlmconv.families.shared.towers.qwen import (
    GATED_FFN,
    NOMINAL_SIZE,
    QWEN2_DEFAULTS,
    QWEN_EPS,
    cut_patch_kernel,
    output_width,
    qwen2_sizes,
    qwen_names,
    require_qwen_tower,
    require_table,
    thinker,
)
from vlmconv.families.shared.towers.siglip import CLIP_PIXELS
from vlmconv.mmproj.metadata import Value, booleans, u32
from vlmconv.projectors.graphs.dynamic import Limits
from vlmconv.projectors.graphs.qwen import WINDOW

QWEN25_DEFAULTS = {
    "depth": 32,
    "hidden_size": 3584,
    "hidden_act": "silu",
    "intermediate_size": 3420,
    "num_heads": 16,
    "patch_size": 14,
    "out_hidden_size": 3584,
    "window_size": 112,
    "fullatt_block_indexes": (7, 15, 23, 31),
}
QWEN35_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "hidden_act": "gelu_pytorch_tanh",
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "out_hidden_size": 3584,
    "num_position_embeddings": 2304,
}
#: A window mask above this size gets a warning. The runtime's own default limit needs half of it.
LARGE_MASK_BYTES = 2**31

_BLOCK = ("visual.blocks.{block}", "v.blk.{block}")
_QWEN2_MERGER = ("ln_q", "mlp.0", "mlp.2")


def merger_names(
    source: str, layers: tuple[str, ...], targets: tuple[str, ...] = ("v.post_ln", "mm.0", "mm.2")
) -> Names:
    return Names(f"visual.{source}", "", dict(zip(layers, targets, strict=True)))


@register(QWEN2_VL)
class Qwen2VL(Converter[Vision]):
    projector = "qwen2vl_merger"
    layouts = "Qwen, transformers"
    resample: ClassVar[int | None] = 3
    processor_defaults: ClassVar[Mapping[str, Any]] = CLIP_PIXELS | size_defaults(56 * 56, 28 * 28 * 1280)
    names = qwen_names("visual") | merger_names("merger", _QWEN2_MERGER)

    tower_defaults: ClassVar[Mapping[str, Any]] = QWEN2_DEFAULTS
    output_key = "hidden_size"
    #: The video processor's default limits, and whether they bound all frames together; None if they are unknown.
    video: tuple[Limits, bool] | None = ((28 * 28 * 128, 28 * 28 * 768), False)

    @classmethod
    def accepts(cls, config: Config) -> bool:
        return thinker(config).has("vision_config")

    @cached_property
    def tower(self) -> Config:
        return thinker(self.config).section("vision_config").with_defaults(self.tower_defaults)

    def hparams(self, config: Config) -> Vision:
        require_qwen_tower(self.tower)
        output = self.output_width(config)
        vision = Vision.from_config(self.tower, self.processor, output_width=output, **self.sizes())
        require_cells(self.processor, vision.patch_size)
        limits = limit_keys(self.limits) | (video_keys(self.job, *self.video) if self.video else {})
        return replace(vision, keys=limits | self.keys(vision))

    def output_width(self, config: Config) -> int | None:
        return output_width(thinker(config), self.tower, self.output_key)

    @cached_property
    def limits(self) -> Limits:
        return pixel_limits(self.processor)

    def sizes(self) -> Mapping[str, Any]:
        return qwen2_sizes(self.tower)

    def keys(self, vision: Vision) -> dict[str, Value]:
        return {}

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        cut_patch_kernel(tensors)


@register(QWEN25_VL)
class Qwen25VL(Qwen2VL):
    projector = "qwen2.5vl_merger"
    names = Qwen2VL.names | Names(*_BLOCK, GATED_FFN)
    tower_defaults = QWEN25_DEFAULTS
    output_key = "out_hidden_size"
    heeds_token_flags = True

    def sizes(self) -> Mapping[str, Any]:
        return {"eps": QWEN_EPS, "image_size": NOMINAL_SIZE}

    def keys(self, vision: Vision) -> dict[str, Value]:
        tower, blocks, cell = self.tower, range(vision.blocks), 2 * vision.patch_size
        full = set(tower.integers("fullatt_block_indexes")) & set(blocks)
        period = min(full, default=vision.blocks) + 1
        if period == 1 or full != set(blocks[period - 1 :: period]):
            why = "llama.cpp gives full attention to exactly every n-th block, for an n above 1: 7, 15, 23 and 31, say"
            tower.refuse("fullatt_block_indexes", why)
        if tower.integer("window_size") // cell != WINDOW // cell:
            tower.refuse("window_size", f"llama.cpp's windows are always {WINDOW} pixels wide")
        self._warn_of_mask(cell)
        return {"n_wa_pattern": u32(period)}

    def _warn_of_mask(self, cell: int) -> None:
        tokens = self.limits[1] // cell**2
        size = 4 * (4 * tokens) ** 2  # A float for each pair of patches.
        if size > LARGE_MASK_BYTES:
            flag = "run llama.cpp with --image-max-tokens 4096, or " if self.heeds_token_flags else ""
            self.findings.warn(
                f"the processor allows {tokens} tokens for an image, for which llama.cpp needs an attention mask of "
                f"{size / 2**30:.0f} GiB. To bound it, {flag}convert with --set max_pixels={4096 * cell**2}"
            )


@register(QWEN25_OMNI)
class Qwen25Omni(Qwen25VL):
    layouts = "whole model, thinker alone"
    names = Qwen25VL.names | Names(*_BLOCK, {f"attn.{part}": f"attn_{part}" for part in "qkv"})


@register(QWEN3_VL)
class Qwen3VL(Qwen2VL):
    projector = "qwen3vl_merger"
    layouts = "transformers"
    names = (
        qwen_names("visual", fused=True)
        | Names("visual", "v", {"pos_embed": "position_embd"})
        | Names(*_BLOCK, {"mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"})
    )
    tower_defaults: ClassVar[Mapping[str, Any]] = QWEN35_DEFAULTS | {"deepstack_visual_indexes": (8, 16, 24)}
    output_key = "out_hidden_size"
    video: tuple[Limits, bool] | None = ((32 * 32 * 128, 32 * 32 * 768), True)

    #: The name of the list of deepstack mergers, if the model has one, and the names of a merger's layers.
    merger_list: str | None = "deepstack_merger_list"
    merger_layers = ("norm", "linear_fc1", "linear_fc2")

    @cached_property
    def deepstack(self) -> tuple[int, ...]:
        chosen = self.tower.integers("deepstack_visual_indexes") if self.merger_list else ()
        blocks = range(depth(self.tower, "num_hidden_layers", "depth"))
        if len(set(chosen) & set(blocks)) < len(chosen):
            self.tower.refuse("deepstack_visual_indexes", f"each must be another one of the {len(blocks)} blocks")
        return chosen[: len(blocks)]

    def choose_names(self, config: Config) -> Names:
        names = self.names | merger_names("merger", self.merger_layers)
        for index, block in enumerate(self.deepstack):
            targets = tuple(f"v.deepstack.{block}.{layer}" for layer in ("norm", "fc1", "fc2"))
            names |= merger_names(f"{self.merger_list}.{index}", self.merger_layers, targets)
        return names

    def sizes(self) -> Mapping[str, Any]:
        side = isqrt(self.tower.integer("num_position_embeddings"))
        return {"eps": QWEN_EPS, "image_size": side * self.tower.side("patch_size")}

    def keys(self, vision: Vision) -> dict[str, Value]:
        marks = booleans(block in self.deepstack for block in range(vision.blocks))
        return {"spatial_merge_size": u32(2), "is_deepstack_layers": marks}

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        super().finish(tensors, hparams)
        require_table(tensors, hparams)

    def expected(self, config: Config) -> Mapping[str, bool]:
        return {f"v.deepstack.{block}.fc1.weight": True for block in self.deepstack}


@register(QWEN35)
class Qwen35(Qwen3VL):
    tower_defaults: ClassVar[Mapping[str, Any]] = QWEN35_DEFAULTS
    merger_list = None

    @cached_property
    def limits(self) -> Limits:
        decision = self.job.checkpoint.document(DECISION_FILE).data
        if fixed := DECISION_LIMITS.get(str(decision.get("format_id"))):
            processor = self.processor.with_defaults(dict(zip(("min_pixels", "max_pixels"), fixed, strict=True)))
            return processor.integer("min_pixels"), processor.integer("max_pixels")
        return pixel_limits(self.processor)


@register(QWEN4)
class Qwen4(Qwen35):
    tower_defaults = QWEN35_DEFAULTS | {"out_hidden_size": 2048}


@register(QWEN3_OMNI)
class Qwen3Omni(Qwen3VL):
    layouts = "whole model, thinker alone"
    video = Qwen2VL.video
    merger_list = "merger_list"
    merger_layers = _QWEN2_MERGER

    def choose_names(self, config: Config) -> Names:
        names = super().choose_names(config)
        return names if self.deepstack else names | Names("visual", "", {"merger_list": Drop()})

    def hparams(self, config: Config) -> Vision:
        if self.deepstack:
            self.findings.warn(
                "a text GGUF from llama.cpp's converter lacks the deepstack layers and rejects this file; one from "
                "`vlmconv export` has them. For the former, run llama.cpp with "
                f"--override-kv qwen3vlmoe.n_deepstack_layers=int:{len(self.deepstack)}"
            )
        else:
            self.findings.note("deepstack_visual_indexes is empty, so no deepstack merger is written")
        return super().hparams(config)
