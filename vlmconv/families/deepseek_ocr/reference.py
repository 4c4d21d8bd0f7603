"""DeepSeek-OCR, Unlimited-OCR and DeepSeek-OCR 2."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.families.deepseek_ocr import (
    DEEPSEEK_OCR,
    DEEPSEEK_OCR2,
    ODD_MARGIN,
    SAM_POSITIONS,
    TILE_POSITIONS,
    UNLIMITED_OCR,
)
from vlmconv.runtime.media import Image
from vlmconv.verification.references.base import Inputs, Pairing, Reference, Trial
from vlmconv.verification.references.geometry import Boxes, grid, nowhere, tiles

_SPELLINGS = {
    "width": "hidden_size",
    "dim": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
}
#: What DeepSeek's code builds; its config states only the width.
_QWEN2 = {
    "intermediate_size": 4864, "num_hidden_layers": 24, "num_attention_heads": 14, "num_key_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}  # fmt: skip


def _respelled(section: Mapping[str, Any]) -> dict[str, Any]:
    return {_SPELLINGS.get(key, key): value for key, value in section.items()}


class _OnSam(Reference):
    """Unlimited-OCR's processor exists only for torchvision. DeepSeek-OCR 2's has the same rules, with other limits."""

    processor_class = "DeepseekOcr2ImageProcessorPil"
    parts: Sequence[str] = ("vision_tower", "multi_modal_projector", "view_separator")
    tiling: ClassVar[Mapping[str, int]] = {}
    on_tiles = TILE_POSITIONS

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        vision = settings.get("vision_config", {})
        if sections := vision.get("width"):
            sam, encoder = self._from_original(sections)
            vision = {"sam_config": sam | {"mlp_dim": 4 * sam["hidden_size"]}, "encoder_config": encoder}
        width = (settings.get("text_config") or settings.get("language_config") or settings)["hidden_size"]
        text = {"hidden_size": width, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
        return {"vision_config": vision, "text_config": text | {"mlp_layer_types": ["dense"]}}

    def _from_original(self, sections: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """transformers' configs of SAM and of the second encoder, from DeepSeek's."""
        raise NotImplementedError

    def processor_settings(self) -> dict[str, Any]:
        return {**self.tiling, **super().processor_settings()}

    def default_input(self) -> Image:
        """The largest without tiles. Every overview is resized, in the same way on both sides."""
        return Image.generate(self.processor.tile_size, self.processor.tile_size)

    def preprocess(self, media: Image) -> Inputs:
        inputs = super().preprocess(media)
        pixels = torch.cat([value.flatten() for key, value in inputs.items() if key.startswith("pixel_values")])
        return {"all_pixels": pixels, **inputs, "num_local_patches": inputs["num_local_patches"].tolist()}

    def forward(self, inputs: Inputs) -> Any:
        return super().forward({key: value for key, value in inputs.items() if key != "all_pixels"})

    def blocks(self) -> Sequence[nn.Module]:
        encoder = self.model.vision_tower.vision_encoder
        return list(getattr(encoder, "encoder", encoder).layers)

    def count(self, media: Any) -> int:
        return len(self._boxes(media.size))

    def pair(self, trial: Trial) -> Pairing | None:
        if "sam-table-for-two-sizes" in trial.metadata.get("vlmconv.workarounds", ()):
            return None
        tables = (value for name, value in self.model.named_parameters() if "pos_embed" in name or "position_" in name)
        if self._grid(trial.media.size) == (0, 0) or not any(table.any() for table in tables):
            return None
        overview = range(len(trial.expected) - len(self._boxes((1, 1))), len(trial.expected))
        return Pairing(overview, overview, self.on_tiles) if len(trial.actual.rows) == len(trial.expected) else None

    def differences(self, trial: Trial) -> Iterator[Difference]:
        if round(1024 * min(trial.media.size) / max(trial.media.size)) % 2:
            yield ODD_MARGIN

    def boxes(self, trial: Trial) -> Boxes:
        return self._boxes(trial.media.size)

    def _boxes(self, size: tuple[int, int]) -> Boxes:
        columns, rows = self._grid(size)
        across, down = (max(size) / side / 2 for side in size)
        overview = self._lines(16, 16, (0.5 - across, 0.5 - down, 0.5 + across, 0.5 + down))
        return np.concatenate([self._tiles(columns, rows) if rows else nowhere(0), overview, nowhere(1)])

    def _lines(self, columns: int, rows: int, within: Sequence[float] = (0, 0, 1, 1)) -> Boxes:
        return grid(columns, rows, within)

    def _tiles(self, columns: int, rows: int) -> Boxes:
        return tiles(columns, rows, self.processor.tile_size // 64)

    def _grid(self, size: tuple[int, int]) -> tuple[int, int]:
        from transformers.models.deepseek_ocr2.image_processing_pil_deepseek_ocr2 import get_optimal_tiled_canvas

        tile, least, most = self.processor.tile_size, self.processor.min_patches, self.processor.max_patches
        return tuple(get_optimal_tiled_canvas(size[::-1], (tile, tile), least, most)) if max(size) > tile else (0, 0)


@register(UNLIMITED_OCR)
class UnlimitedOCR(_OnSam):
    model_class = "UnlimitedOcrModel"
    parts = (*_OnSam.parts, "image_newline")
    tiling = {"tile_size": 640, "max_patches": 32}

    def _from_original(self, sections: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        clip = _respelled(sections["clip-l-14-224"])
        return _respelled(sections["sam_vit_b"]), clip | {"intermediate_size": 4 * clip["hidden_size"]}

    def preprocess(self, media: Image) -> Inputs:
        return {**super().preprocess(media), "patches_grid": [self._grid(media.size)]}

    def added_blocks(self, metadata: Mapping[str, Any]) -> int:
        return 2 * ("clip-table-by-lookup" in metadata.get("vlmconv.workarounds", ()))

    def _lines(self, columns: int, rows: int, within: Sequence[float] = (0, 0, 1, 1)) -> Boxes:
        """A newline token ends each line."""
        lines = grid(columns, rows, within).reshape(rows, columns, 4)
        return np.concatenate([lines, nowhere(rows)[:, None]], axis=1).reshape(-1, 4)

    def _tiles(self, columns: int, rows: int) -> Boxes:
        side = self.processor.tile_size // 64
        return self._lines(columns * side, rows * side)


@register(DEEPSEEK_OCR)
class DeepSeekOCR(UnlimitedOCR):
    tiling = {"tile_size": 640, "max_patches": 9}


@register(DEEPSEEK_OCR2)
class DeepSeekOCR2(_OnSam):
    model_class = "DeepseekOcr2Model"
    on_tiles = SAM_POSITIONS

    def _from_original(self, sections: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        sam, qwen2 = _respelled(sections["sam_vit_b"]), _QWEN2 | _respelled(sections["qwen2-0-5b"])
        # The published config repeats the first model's last width, which the code replaces.
        return sam | {"downsample_channels": [sam["downsample_channels"][0], qwen2["hidden_size"]]}, qwen2
