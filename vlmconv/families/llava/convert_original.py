"""LLaVA-1.5 and LLaVA-NeXT as their own code saves them: a text model and a projector, and the name of a tower."""

from collections.abc import Mapping

from vlmconv.config import Config, Document
from vlmconv.conversion.hparams import Vision
from vlmconv.conversion.names import Names
from vlmconv.conversion.registry import register
from vlmconv.errors import SourceError
from vlmconv.families.llava.convert import UNUSED, Llava, LlavaNext, is_original, pinpoints
from vlmconv.families.llava.convert_tower import LlavaTower
from vlmconv.mmproj.graphs.mlp import STITCHES
from vlmconv.mmproj.metadata import Value, boolean, i32s
from vlmconv.text import printable

ARCHITECTURES = ("LlavaLlamaForCausalLM", "LlavaMistralForCausalLM", "LlavaQwenForCausalLM", "LlavaMptForCausalLM")
MODEL_TYPES = ("llava", "llava_llama", "llava_mistral", "llava_qwen", "llava_mpt")
DEFAULTS = {"mm_projector_type": "linear", "mm_patch_merge_type": "flat"}

PROJECTOR = Names("mm_projector", "mm", {"0": "0", "2": "2"})


def _is_tiled(config: Config) -> bool:
    return "anyres" in str(config.get("image_aspect_ratio"))


@register(*ARCHITECTURES, model_types=MODEL_TYPES, examples=["liuhaotian/llava-v1.5-7b"])
class OriginalLlava(Llava):
    layouts = "original"

    @classmethod
    def accepts(cls, config: Config) -> bool:
        return is_original(config) and not _is_tiled(config)

    def prepare(self, config: Config) -> None:
        self.tower = LlavaTower.select(self._tower_config(config), config, "mm_vision_select_layer")
        # A tower that was saved with the model may have been trained with it, so it comes before the named one.
        stored = {name.partition(".")[0] for name in self.job.checkpoint.tensors}
        root = next((root for root in ("vision_tower", "vision_model") if root in stored), "")
        self.names = UNUSED | self.tower.names(root) | PROJECTOR
        self.projector_bias = True

    def _tower_config(self, config: Config) -> Config:
        """Only the tower's own checkpoint has its settings, even where the model holds its weights."""
        job = self.job
        if job.checkpoint.base is None:
            if not config.has("mm_vision_tower"):
                raise SourceError(f"{config.document.file} has no mm_vision_tower; name the tower with --base")
            job.checkpoint = job.checkpoint.with_tower(config.text("mm_vision_tower"))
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
        if not self.tower.is_clip:
            config.require("mm_vision_select_layer", -2, why="LLaVA's forks agree only on -2 for a SigLIP tower")
        if config.get("mm_use_im_start_end") is True:
            self.findings.warn("this model expects <im_start> and <im_end> around an image; llama.cpp adds neither")
        if config.get("image_aspect_ratio") == "pad":
            self.differences = ()
        return self.tower.hparams(self.processor, self.tiling(config), output_width=config.integer("hidden_size"))


@register(*ARCHITECTURES, model_types=MODEL_TYPES, examples=["liuhaotian/llava-v1.6-mistral-7b"])
class OriginalLlavaNext(OriginalLlava):
    family = LlavaNext.family
    differences = LlavaNext.differences

    @classmethod
    def accepts(cls, config: Config) -> bool:
        return is_original(config) and _is_tiled(config)

    def tiling(self, config: Config) -> dict[str, Value]:
        """Unlike transformers, LLaVA's own code reads a pinpoint as width and height."""
        config.require("image_aspect_ratio", "anyres")
        stitches = config.choice("mm_patch_merge_type", {"spatial_unpad": True, "spatial": False, "flat": False})
        keys = {"image_grid_pinpoints": i32s(side for pair in pinpoints(config) for side in pair)}
        return keys if stitches else keys | {STITCHES: boolean(False)}
