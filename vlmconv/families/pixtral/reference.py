"""Pixtral, Mistral 3 and LightOnOCR. Mistral's own layout runs in transformers' classes, which compute the same."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import nn

from vlmconv.core.declaration import Difference
from vlmconv.core.errors import SourceError
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor, compute
from vlmconv.families.pixtral import BLACK_BARS, LIGHTON_OCR, PIXTRAL
from vlmconv.runtime.media import Image
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.verification.references.base import Inputs, Reference, Trial, is_named, rows_of, text_stand_in
from vlmconv.verification.references.geometry import Boxes, grid, nowhere


@register(PIXTRAL)
class Mistral3(Reference):
    model_class = "Mistral3Model"
    processor_class = "PixtralImageProcessorPil"
    parts: tuple[str, ...] = ("vision_tower", "multi_modal_projector")
    #: Whether each line of cells but the last ends in the text model's embedding of a token.
    breaks = True

    @property
    def cell(self) -> int:
        return int(self.config.vision_config.patch_size * getattr(self.config, "spatial_merge_size", 1))

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        text = settings.get("text_config") or {}
        if "hidden_size" in text:  # transformers may not know the text model, of which only these two matter.
            settings["text_config"] = text_stand_in(text["hidden_size"]) | {
                "rms_norm_eps": text.get("rms_norm_eps", 1e-6)
            }
        return settings

    def processor_settings(self) -> dict[str, Any]:
        """PixtralProcessor gives its image processor the merged cell as the patch size."""
        settings = super().processor_settings() | {"patch_size": self.cell}
        if not self.checkpoint.processor("image").found:
            tower = self.config.vision_config
            settings.setdefault("size", {"longest_edge": getattr(tower, "max_image_size", tower.image_size)})
        return settings

    def default_input(self) -> Image:
        most = max(self.processor.size["longest_edge"] // self.cell, 1)
        return Image.generate(self.cell * min(7, most), self.cell * min(5, most))

    def forward(self, inputs: Inputs) -> Any:
        cells = torch.from_numpy(rows_of(self.model.get_image_features(**inputs, output_hidden_states=True)))
        if not self.breaks:
            return cells
        lines = torch.split(cells, self._cells(inputs)[0])
        return torch.cat([part for line in lines for part in (line, self._break_embedding)][:-1])

    def count(self, media: Any) -> int:
        columns, rows = self._cells(self.processor(PIL.Image.fromarray(media.pixels)))
        return columns * rows + self.breaks * (rows - 1)

    def blocks(self) -> Sequence[nn.Module]:
        layers = list(self.model.get_submodule(self.parts[0]).transformer.layers)
        return layers[: max(np.ravel(getattr(self.config, "vision_feature_layer", -1)) % (len(layers) + 1))]

    def boxes(self, trial: Trial) -> Boxes:
        columns, rows = self._cells(trial.inputs)
        lines = np.split(grid(columns, rows), rows)
        return np.concatenate([part for line in lines for part in (line, nowhere(int(self.breaks)))][:-1])

    def _cells(self, inputs: Inputs) -> tuple[int, int]:
        height, width = map(int, inputs["image_sizes"][0])
        return width // self.cell, height // self.cell

    @cached_property
    def _break_embedding(self) -> torch.Tensor:
        token = self.processor_settings().get("image_break_token", "[IMG_BREAK]")
        stated = getattr(self.config.vision_config, "image_break_token_id", -1)
        row = stated if stated >= 0 else self.checkpoint.token_id(token)
        stored = self.checkpoint.tensors
        table = next((name for name in ("embed_tokens.weight", "tok_embeddings.weight") if name in stored), None)
        if row is None or table is None:
            raise SourceError(f"{self.checkpoint.label} lacks the id or the embedding of the image break token")
        return torch.tensor(stored[table].slice(row, row + 1).numpy())


@register(PIXTRAL)
class Pixtral(Mistral3):
    model_class = "LlavaModel"

    @classmethod
    def accepts(cls, checkpoint: Checkpoint) -> bool:
        return is_named(checkpoint, "Llava", "llava")


@register(PIXTRAL)
class MistralLayout(Mistral3):
    """`params.json`, for a model that merges patches."""

    renames = {
        r"^vision_encoder\.": "vision_tower.",
        r"\.w([qkvo])\.": r".\1_proj.",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
        r"^vision_language_adapter\.w_in\.": "multi_modal_projector.linear_1.",
        r"^vision_language_adapter\.w_out\.": "multi_modal_projector.linear_2.",
        r"^pre_mm_projector_norm\.": "multi_modal_projector.norm.",
        r"^patch_merger\.": "multi_modal_projector.patch_merger.",
    }
    merges = True

    @classmethod
    def accepts(cls, checkpoint: Checkpoint) -> bool:
        config = checkpoint.config().data
        tower = config.get("vision_encoder") if "dim" in config else None
        return isinstance(tower, Mapping) and (tower.get("mm_projector_id") == "patch_merge") == cls.merges

    def settings(self) -> dict[str, Any]:
        params = Reference.settings(self)
        tower = {"hidden_act": "silu"} | params["vision_encoder"] | {"model_type": "pixtral"}
        merging = {"spatial_merge_size": tower.get("spatial_merge_size", 1)}
        return {
            "vision_config": tower,
            "text_config": text_stand_in(params["dim"]) | {"rms_norm_eps": 1e-5},
            "vision_feature_layer": -1,
            "multimodal_projector_bias": tower.get("adapter_bias", True),
            **(merging if self.merges else {"vision_feature_select_strategy": "full"}),
        }

    def tensors(self) -> Mapping[str, Tensor]:
        stored = super().tensors()
        tensors = {name: stored[name] for name in stored if name.startswith(self.parts)}
        # Mistral rotates channels 2i and 2i + 1 of a head together; transformers, i and i + half.
        channels = np.arange(self.config.vision_config.hidden_size).reshape(-1, self.config.vision_config.head_dim)
        order = np.hstack([channels[:, 0::2], channels[:, 1::2]]).ravel()
        for name in [name for name in tensors if re.search(r"\.[qk]_proj\.", name)]:
            tensors[name] = compute(lambda rows: rows[order], tensors[name].shape, name, tensors[name])
        return tensors


@register(PIXTRAL)
class PlainMistralLayout(MistralLayout):
    model_class = "LlavaModel"
    merges = False


@register(LIGHTON_OCR)
class LightOnOcr(Mistral3):
    model_class = "LightOnOcrModel"
    parts = ("vision_encoder", "vision_projection")
    renames = {r"^vision_tower\.": "vision_encoder.", r"^multi_modal_projector\.": "vision_projection."}
    breaks = False

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"model_type": "lighton_ocr"}

    def differences(self, trial: Trial) -> Iterator[Difference]:
        (width, height), (columns, rows) = trial.media.size, self._cells(trial.inputs)
        if width * rows != height * columns:
            yield BLACK_BARS.detailed(cure=f"Resize both sides of the image to multiples of {self.cell} first.")
