"""PaddleOCR-VL."""

from collections.abc import Iterator

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.paddleocr import PADDLEOCR_VL, POSITION_SMOOTHING
from vlmconv.families.shared.references.dynamic import DynamicSize
from vlmconv.verification.references.base import Trial


@register(PADDLEOCR_VL)
class PaddleOcrVL(DynamicSize):
    model_class = "PaddleOCRVLModel"
    processor_class = "PaddleOCRVLImageProcessorPil"
    parts = ("visual", "projector")

    @property
    def table_cells(self) -> int:
        """The fewest cells along a side for which the position table is not shrunk."""
        tower = self.config.vision_config
        return int(-(-(tower.image_size // tower.patch_size) // tower.spatial_merge_size))

    def default_cells(self) -> tuple[int, int]:
        return self.table_cells + 2, self.table_cells

    def differences(self, trial: Trial) -> Iterator[Difference]:
        yield from self.letterboxing(trial)
        yield from super().differences(trial)
        if min(self.cells(trial.inputs)) < self.table_cells:
            least = self.table_cells * self.cell
            yield POSITION_SMOOTHING.detailed(cure=f"Pad the image so that each side has at least {least} pixels.")
