"""Janus and Janus-Pro. DeepSeek's own layout runs in transformers' class, which computes the same."""

from collections.abc import Iterator, Mapping
from typing import Any

from vlmconv.core.declaration import Difference
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor
from vlmconv.families.janus import JANUS, PADDING
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.verification.references.base import Reference, Trial, text_stand_in


@register(JANUS)
class Janus(Reference):
    model_class = "JanusModel"
    processor_class = "JanusImageProcessorPil"
    parts = ("vision_model", "aligner")

    def processor_settings(self) -> dict[str, Any]:
        return self.tower_sized(super().processor_settings())

    def differences(self, trial: Trial) -> Iterator[Difference]:
        short, long = sorted(trial.media.size)
        scaled, rest = divmod(short * self.processor.size["height"], long)
        grey = tuple(self.processor.background_color) == (127, 127, 127)
        if short < long and (rest or scaled < self.processor.min_size or not grey):
            yield PADDING


@register(JANUS)
class DeepSeekJanus(Janus):
    renames = {
        r"^vision_model\.vision_tower\.patch_embed\.proj\.": "vision_model.embeddings.patch_embedding.",
        r"^vision_model\.vision_tower\.pos_embed$": "vision_model.embeddings.position_embedding.weight",
        r"^vision_model\.vision_tower\.norm\.": "vision_model.post_layernorm.",
        r"^vision_model\.vision_tower\.blocks\.": "vision_model.encoder.layers.",
        r"\.norm([12])\.": r".layer_norm\1.",
        r"\.attn\.proj\.": ".self_attn.projection_layer.",
        r"^aligner\.layers\.0\.": "aligner.fc1.",
        r"^aligner\.layers\.2\.": "aligner.hidden_layers.0.",
    }

    @classmethod
    def accepts(cls, checkpoint: Checkpoint) -> bool:
        return "aligner_config" in checkpoint.config().data

    def settings(self) -> dict[str, Any]:
        stored = super().settings()
        tower, aligner = stored["vision_config"]["params"], stored["aligner_config"]["params"]
        large = "so400m" not in tower.get("model_name", "")
        width, layers, patch, ratio = (1024, 24, 16, 4) if large else (1152, 27, 14, 3.7362)
        last = tower.get("select_layer", -2)
        vision = {
            "hidden_size": width,
            "num_hidden_layers": min(layers, last if last > 0 else layers + last + 1),
            "patch_size": patch,
            "mlp_ratio": ratio,
            "image_size": tower.get("image_size", 336),
            "projection_dim": aligner["n_embed"],
            "depth": aligner.get("depth", 1),
        }
        return {"vision_config": vision, "text_config": text_stand_in(aligner["n_embed"])}

    def processor_settings(self) -> dict[str, Any]:
        settings = super().processor_settings()
        side = settings.pop("image_size", self.config.vision_config.image_size)
        return settings | {"size": {"height": side, "width": side}}

    def tensors(self) -> Mapping[str, Tensor]:
        stored = super().tensors()
        tensors: dict[str, Tensor] = {}
        for name in (name for name in stored if name.startswith(self.parts)):
            tensor = stored[name]
            if ".attn.qkv." in name:
                names = [name.replace(".attn.qkv.", f".self_attn.{letter}_proj.") for letter in "qkv"]
                tensors.update(zip(names, tensor.split(3), strict=True))
            else:
                tensors[name] = tensor.reshape(*tensor.shape[-2:]) if ".position_embedding." in name else tensor
        return tensors
