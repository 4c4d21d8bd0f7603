"""PaliGemma 1 and 2, and ColPali. llama.cpp has no graph for them, but Janus-Pro's can compute the same."""

import math

import numpy as np

from vlmconv.conversion.converter import Converter
from vlmconv.conversion.hparams import Vision, text_width
from vlmconv.conversion.names import Names
from vlmconv.conversion.rewrites.pinpoints import stretch_to_one_view
from vlmconv.core.config import Config
from vlmconv.core.registry import register
from vlmconv.core.tensor import Tensor, compute, full
from vlmconv.families.paligemma import PALIGEMMA
from vlmconv.families.shared.differences import PLAIN_LETTERBOXING
from vlmconv.families.shared.towers.siglip import SIGLIP_DEFAULTS, SIGLIP_PIXELS, siglip_names
from vlmconv.mmproj.metadata import Value, boolean
from vlmconv.projectors.graphs.janus_pro import LINEAR_PROJECTOR


@register(PALIGEMMA)
class PaliGemma(Converter[Vision]):
    projector = "janus_pro"
    layouts = "transformers, ColPali"
    resample = 3
    square_input = True
    processor_defaults = SIGLIP_PIXELS
    names = siglip_names("vision_tower") | Names("multi_modal_projector", "mm", {"linear": "1"})

    def hparams(self, config: Config) -> Vision:
        if config.has("vlm_config"):
            self.findings.note("the retrieval head follows the text model, so it is no part of an mmproj")
        model = config.section("vlm_config", "")
        why = "the embeddings are scaled for llama.cpp's gemma and gemma2 text models"
        model.require("text_config.model_type", "gemma", "gemma2", why=why)
        tower = model.section("vision_config").with_defaults(SIGLIP_DEFAULTS)
        keys = {LINEAR_PROJECTOR: boolean(True)}
        return Vision.from_config(tower, self.processor, output_width=text_width(model), keys=keys)

    def finish(self, tensors: dict[str, Tensor], hparams: Vision) -> None:
        """Write the linear layer W as an MLP: Wx = W f(x) - W f(-x) holds for each f that the runtime has.

        The text model multiplies every input embedding by the root of its width, which is meant only for tokens.
        """
        width = hparams.width
        weight = tensors["mm.1.weight"]
        if weight.shape[1:] != (width,) or not weight.size:
            raise weight.misfit(f"its rows must be as wide as the tower, {width}")
        shrink = 1 / math.sqrt(weight.shape[0])
        tensors["mm.0.weight"] = compute(
            lambda: _both_signs(width), (2 * width, width), "the identity and its negative"
        )
        tensors["mm.0.bias"] = full((2 * width,), 0)
        tensors["mm.1.weight"] = weight.scale(shrink).map_rows(lambda w: np.hstack([w, -w]), "and negated", 2 * width)
        tensors["mm.1.bias"] = tensors["mm.1.bias"].scale(shrink)

    def rewrite(self, tensors: dict[str, Tensor], metadata: dict[str, Value], hparams: Vision) -> None:
        if not stretch_to_one_view(self, metadata):
            self.warn_of(PLAIN_LETTERBOXING)


def _both_signs(width: int) -> np.ndarray:
    return np.eye(2 * width, width, dtype=np.float32) - np.eye(2 * width, width, -width, dtype=np.float32)
