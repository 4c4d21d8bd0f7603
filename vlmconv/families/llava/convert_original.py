"""LLaVA-1.5 and LLaVA-NeXT as their own code saves them: a text model and a projector, and the name of a tower."""

from collections.abc import Mapping
from functools import cached_property

from vlmconv.conversion.hparams import Vision
from vlmconv.conversion.names import Names
from vlmconv.core.config import Config, Document
from vlmconv.core.errors import SourceError
from vlmconv.core.registry import register
from vlmconv.core.text import printable
from vlmconv.families.llava import LLAVA, LLAVA_NEXT, MARKERS
from vlmconv.families.llava.convert import UNUSED, Llava, is_original, pinpoints
from vlmconv.families.llava.convert_tower import LlavaTower
from vlmconv.mmproj.metadata import Value, boolean, i32s
from vlmconv.projectors.graphs.mlp import STITCHES

DEFAULTS = {"mm_projector_type": "linear", "mm_patch_merge_type": "flat"}

PROJECTOR = Names("mm_projector", "mm", {"0": "0", "2": "2"})


def _is_tiled(config: Config) -> bool:
    return "anyres" in str(config.get("image_aspect_ratio"))


@register(LLAVA)
class OriginalLlava(Llava):
    layouts = "original"

    @classmethod
    def accepts(cls, config: Config) -> bool:
        return is_original(config) and not _is_tiled(config)

    def tower_source(self, config: Config) -> str | None:
        """Only the tower's own checkpoint has its settings, even where the model holds its weights."""
        if self.job.checkpoint.base:
            return None
        if not config.has("mm_vision_tower"):
            raise SourceError(f"{config.document.file} has no mm_vision_tower; name the tower with --base")
        return config.text("mm_vision_tower")

    @cached_property
    def features(self) -> LlavaTower:
        return LlavaTower.select(self.tower, self.config, "mm_vision_select_layer")

    def choose_names(self, config: Config) -> Names:
        # A tower that was saved with the model may have been trained with it, so it comes before the named one.
        root = next((root for root in ("vision_tower", "vision_model") if self.holds(f"{root}.")), "")
        return UNUSED | self.features.names(root) | PROJECTOR

    @cached_property
    def tower(self) -> Config:
        job = self.job
        base = job.checkpoint.base
        assert base is not None
        document, stated = base.config(), job.checkpoint.config().data.get("vision_config")
        if not document.found:
            raise SourceError(f"the tower in {printable(base.label)} has no {document.file}")
        alone = {} if "vision_config" in document.data else document.data
        settings = {**alone, **(stated if isinstance(stated, Mapping) else {})}
        settings.setdefault("model_type", document.data.get("model_type"))
        file = f"{document.file} of {printable(base.label)}"
        return Config(Document(file, {"vision_config": settings}), job.reading).section("vision_config")

    def hparams(self, config: Config) -> Vision:
        config = config.with_defaults(DEFAULTS)
        config.require("mm_projector_type", "mlp2x_gelu")
        config.require("mm_vision_select_feature", "patch")
        config.require("s2", False, why="llama.cpp runs the tower at one scale")
        if config.has("mm_resampler_type"):
            config.refuse("mm_resampler_type", "llama.cpp has no resampler before LLaVA's projector")
        if not self.features.is_clip:
            config.require("mm_vision_select_layer", -2, why="LLaVA's forks agree only on -2 for a SigLIP tower")
        if config.switch("mm_use_im_start_end", False):
            self.warn_of(MARKERS)
        return self.vision(config.integer("hidden_size"))

    @cached_property
    def pads(self) -> bool:
        return self.config.has("image_aspect_ratio") and self.config.text("image_aspect_ratio") == "pad"


@register(LLAVA_NEXT)
class OriginalLlavaNext(OriginalLlava):
    @classmethod
    def accepts(cls, config: Config) -> bool:
        return is_original(config) and _is_tiled(config)

    def tiling(self, config: Config) -> dict[str, Value]:
        """Unlike transformers, LLaVA's own code reads a pinpoint as width and height."""
        config.require("image_aspect_ratio", "anyres")
        stitches = config.choice("mm_patch_merge_type", {"spatial_unpad": True, "spatial": False, "flat": False})
        keys = {"image_grid_pinpoints": i32s(side for pair in pinpoints(config) for side in pair)}
        return keys if stitches else keys | {STITCHES: boolean(False)}
