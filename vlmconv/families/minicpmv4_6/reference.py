"""MiniCPM-V 4.6 and 4.7, and MiniCPM-OCR."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from vlmconv.core.declaration import Difference
from vlmconv.core.errors import SourceError
from vlmconv.core.registry import register
from vlmconv.families.minicpmv.reference import most_slices
from vlmconv.families.minicpmv4_6 import COARSER_SIZES, MINICPM_OCR, MINICPM_V46, MINICPM_V47, SMALL_VIEWS
from vlmconv.families.shared.differences import EXTRA_SLICE, SIZE_ROUNDING
from vlmconv.projectors.graphs.slicing import merger_views
from vlmconv.runtime.media import Image, Media
from vlmconv.verification.references.base import Inputs, Pairing, Reference, Trial, text_stand_in
from vlmconv.verification.references.geometry import Boxes, grid, nowhere


@register(MINICPM_V46)
class MiniCPMV46(Reference):
    model_class = "MiniCPMV4_6Model"
    processor_class = "MiniCPMV4_6ImageProcessorPil"
    parts = ("vision_tower", "merger")

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        width = settings.get("text_config", {}).get("hidden_size", 4096)
        return settings | {"text_config": text_stand_in(width)}

    def processor_settings(self) -> dict[str, Any]:
        shared = {"downsample_mode": self.config.downsample_mode, "patch_size": self.config.vision_config.patch_size}
        return shared | super().processor_settings()

    def default_input(self) -> Image:
        return Image.generate(self.processor.scale_resolution, self.processor.scale_resolution)

    @property
    def scale(self) -> int:
        return 2 if self.processor.downsample_mode == "4x" else 4

    def forward(self, inputs: Inputs) -> Any:
        mode = self.processor.downsample_mode
        views = self.model.get_image_features(inputs["pixel_values"], inputs["target_sizes"], mode).pooler_output
        return [self._embedding(part) if isinstance(part, str) else views[part] for part in self._order(inputs)]

    def _order(self, inputs: Inputs) -> list[int | str]:
        """What the file's embeddings stand for: views by their number, and tokens by their text."""
        return list(range(len(inputs["target_sizes"])))

    def _embedding(self, token: str) -> torch.Tensor:
        """The tokenizer's id counts first, because the processor uses it."""
        keys = {"</image>": "image_end_id", "<slice>": "slice_start_id", "</slice>": "slice_end_id", "\n": "newline_id"}
        ids = (self.checkpoint.token_id(token), getattr(self.config, keys[token]))
        row = next((row for row in ids if row is not None), None)
        if row is None:
            raise SourceError(f"{self.checkpoint.label} has no id for {token!r}; name the original model with --base")
        return torch.tensor(self.checkpoint.tensors["embed_tokens.weight"].slice(row, row + 1).numpy())

    def count(self, media: Media) -> int:
        inputs = self.preprocess(media)
        tokens = (inputs["target_sizes"].prod(1) // self.scale**2).tolist()
        return sum(1 if isinstance(part, str) else tokens[part] for part in self._order(inputs))

    def differences(self, trial: Trial) -> Iterator[Difference]:
        rules = self.processor
        sizes = [(columns, rows) for rows, columns in (trial.inputs["target_sizes"] * rules.patch_size).tolist()]
        step = self.scale if trial.metadata.get("clip.projector_type") == "minicpm_ocr_1_0" else 4
        runtime = merger_views(rules.scale_resolution, step * rules.patch_size, most_slices(rules), trial.media.size)
        if len(sizes) == 1 < len(runtime.sizes):
            yield EXTRA_SLICE
        elif sizes != runtime.sizes:
            yield SIZE_ROUNDING if step == self.scale else COARSER_SIZES

    def boxes(self, trial: Trial) -> Boxes:
        places = [(0, 0, 1, 1), *grid(*trial.inputs["grids"][0][::-1])]
        sizes = (trial.inputs["target_sizes"] // self.scale).tolist()
        views = [grid(columns, rows, place) for (rows, columns), place in zip(sizes, places, strict=True)]
        order = self._order(trial.inputs)
        return np.concatenate([nowhere(1) if isinstance(part, str) else views[part] for part in order])


@register(MINICPM_OCR)
class MiniCPMOcr(MiniCPMV46):
    """Its own image processor needs torchvision and OpenCV. That of 4.6 is the same if it enlarges all small views."""

    model_class = "MiniCPMOcrModel"
    name = f"transformers' {model_class}, with MiniCPM-V 4.6's image processor"

    def pair(self, trial: Trial) -> Pairing | None:
        enlarges = self.processor_settings().get("small_image_upsize", "always") == "always"
        tokens = range(len(trial.expected))
        return None if enlarges or len(trial.actual.rows) != len(tokens) else Pairing(tokens, tokens, SMALL_VIEWS)


@register(MINICPM_V47)
class MiniCPMV47(MiniCPMV46):
    model_class = "MiniCPMV4_7Model"

    def preprocess(self, media: Image) -> Inputs:
        """The runtime shows only the first view of a run of embeddings, so the overview stands for the input."""
        inputs = super().preprocess(media)
        length = int(inputs["target_sizes"][0].prod()) * self.processor.patch_size
        return {"overview": inputs["pixel_values"][..., :length], **inputs}

    def _order(self, inputs: Inputs) -> list[int | str]:
        """The processor's text for an image, from just after `<image>`."""
        rows, columns = inputs["grids"][0]
        order: list[int | str] = [0, "</image>"]
        for index in range(rows * columns):
            if index and index % columns == 0:
                order.append("\n")
            order += ["<slice>", index + 1, "</slice>"]
        return order
