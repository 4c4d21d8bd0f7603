"""MiniCPM-V 2.5 to 4.5, and the vision encoder of MiniCPM-o: the models with a resampler."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from vlmconv.conversion.hparams import Vision, depth
from vlmconv.conversion.names import Bare, Names, Transposed
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor, compute, full
from vlmconv.families.minicpmv import MINICPM_O, MINICPM_V
from vlmconv.families.shared.towers.navit import SLICING_DEFAULTS, SlicedSiglip
from vlmconv.families.shared.towers.siglip import SIGLIP_DEFAULTS, siglip_names
from vlmconv.mmproj.metadata import i32, u32

#: What OpenBMB's code takes where the whole `vision_config` is absent.
USUAL_TOWER = SIGLIP_DEFAULTS | {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "image_size": 980,
    "patch_size": 14,
}

RESAMPLER_NAMES = Names("resampler", "resampler", {
    "query": Bare("query"), "proj": Bare(Transposed("proj.weight")), "kv_proj": "kv",
    "ln_q": "ln_q", "ln_kv": "ln_kv", "ln_post": "ln_post",
    "attn.in_proj_weight": Bare("attn.q.weight", "attn.k.weight", "attn.v.weight"),
    "attn.in_proj_bias": Bare("attn.q.bias", "attn.k.bias", "attn.v.bias"),
    "attn.out_proj": "attn.out",
})  # fmt: skip


@register(MINICPM_V)
class MiniCPMV(SlicedSiglip):
    projector = "resampler"
    layouts = "OpenBMB"
    processor_defaults = SLICING_DEFAULTS | {"norm_mean": 0.5, "norm_std": 0.5}
    names = siglip_names("vpm") | RESAMPLER_NAMES
    #: The runtime's number for each `version`.
    versions: ClassVar[Mapping[str, int]] = {"2.5": 2, "2.6": 3, "4.0": 5, "4": 5, "4.5": 6}

    def hparams(self, config: Config) -> Vision:
        tower = config.section("vision_config")
        tower = tower.with_defaults(SIGLIP_DEFAULTS if config.has("vision_config") else USUAL_TOWER)
        config.require("scale_emb", 1, why="no model that llama.cpp runs with a resampler scales its text embeddings")
        version = self._version(config)
        queries = config.integer("query_num", default=96 if version == 2 else 64)
        stored = depth(tower, "num_hidden_layers")
        pixels = self.processor if self.processor.document.found else self.processor.without_defaults()
        return self.sliced_vision(
            tower,
            {"clip.minicpmv_version": i32(version), "clip.minicpmv_query_num": u32(queries)},
            blocks=stored - config.flag("drop_vision_last_layer", default=True),
            stored_blocks=stored,
            mean=pixels.channels("norm_mean"),
            std=pixels.channels("norm_std"),
            output_width=config.integer("hidden_size"),
        )

    def _version(self, config: Config) -> int:
        """Configs state it as a number or as text. Those of 2.5 predate the key, and only they have 96 queries."""
        stated = config.get("version")
        if stated is None and config.has("query_num") and config.integer("query_num") == 96 and "2.5" in self.versions:
            return self.versions["2.5"]
        if str(stated) not in self.versions:
            known = ", ".join(version for version in self.versions if "." in version)
            why = f"llama.cpp runs only {self.family} {known}. If it is one of these, name it with --set version=NUMBER"
            config.refuse("version", why)
        return self.versions.get(str(stated), max(self.versions.values()))

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        tensors["resampler.pos_embed_k"] = full((1, 1), 0)
        if (width := hparams.width) == hparams.output_width and "resampler.kv.weight" not in tensors:
            # The model has no such layer when the widths agree.
            tensors["resampler.kv.weight"] = compute(lambda: np.eye(width), (width, width), "identity")


@register(MINICPM_O)
class MiniCPMO(MiniCPMV):
    versions = {"2.6": 4, "4.5": 100045}
