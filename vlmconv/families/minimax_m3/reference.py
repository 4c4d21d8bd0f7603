"""MiniMax-M3. Its image processor needs torchvision; Qwen2-VL's has the same rule and the same order of patches."""

from collections.abc import Iterator
from typing import Any

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.minimax_m3 import MINIMAX_M3, TOKEN_LIMITS
from vlmconv.families.shared.differences import SIZE_ROUNDING, THIN_IMAGE
from vlmconv.families.shared.references.dynamic import DynamicSize
from vlmconv.verification.references.base import Reference, Trial


@register(MINIMAX_M3)
class MiniMaxM3(DynamicSize):
    model_class = "MiniMaxM3SparseForConditionalGeneration"
    processor_class = "Qwen2VLImageProcessorPil"
    parts = ("model.vision_tower", "model.multi_modal_projector")

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        settings["vision_config"].pop("model_type", None)
        return settings

    def processor_settings(self) -> dict[str, Any]:
        settings = Reference.processor_settings(self)
        stated = size if isinstance(size := settings.get("size"), dict) else {}
        return {**settings, "size": {"shortest_edge": 56 * 56, "longest_edge": 672 * 672, **stated}}

    def differences(self, trial: Trial) -> Iterator[Difference]:
        shared = list(super().differences(trial))
        if len(trial.actual.rows) != len(trial.expected) and THIN_IMAGE not in shared:
            on_the_half = any(side % (2 * self.cell) * 2 == self.cell for side in trial.media.size)
            yield SIZE_ROUNDING if on_the_half else TOKEN_LIMITS
        yield from shared
