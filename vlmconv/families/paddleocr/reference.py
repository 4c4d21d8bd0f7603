"""PaddleOCR-VL."""

from collections.abc import Iterator

from vlmconv.families.shared.references.dynamic import DynamicSize
from vlmconv.verification.references.base import Trial
from vlmconv.verification.results import KnownDifference


class PaddleOcrVL(DynamicSize):
    architectures = ("PaddleOCRVLForConditionalGeneration", "PaddleOCRVLModel")
    model_types = ("paddleocr_vl",)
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

    def differences(self, trial: Trial) -> Iterator[KnownDifference]:
        yield from self.letterboxing(trial)
        yield from super().differences(trial)
        if min(self.cells(trial.inputs)) < self.table_cells:
            yield KnownDifference(
                "position smoothing",
                "llama.cpp shrinks the position table with antialiasing, and the model does it without.",
                f"Pad the image so that each side has at least {self.table_cells * self.cell} pixels.",
            )
