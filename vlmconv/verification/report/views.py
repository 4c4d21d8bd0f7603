"""What each side's encoder saw of an image, as pictures again."""

import numpy as np
import PIL.Image
import torch

from vlmconv.core.tensor import Floats
from vlmconv.preprocessing.geometry import Geometry
from vlmconv.runtime.media import Image
from vlmconv.verification.inputs.preprocessed import Preprocessed
from vlmconv.verification.parity.passes import Run

Picture = PIL.Image.Image


def of_runtime(run: Run) -> list[Picture]:
    """The tiles and the overview, in the order in which they were encoded."""
    return [picture for values in run.trace.views for picture in _pictures(values, run)]


def of_model(run: Run, geometry: Geometry | None) -> tuple[list[Picture], str]:
    """The processor's own views if it gives them whole, and else a substitute; with words that say which."""
    tensors = [value for value in run.model.inputs.values() if torch.is_tensor(value) and value.is_floating_point()]
    patch = run.trial.metadata["clip.vision.patch_size"]
    uncut = (tensor.float().numpy() for tensor in tensors if min(tensor.shape[-2:], default=0) > patch)
    if whole := [picture for values in uncut for picture in _pictures(values, run)]:
        return whole, ""
    image = run.model.media
    assert isinstance(image, Image)
    if geometry and geometry.steps(image.size):
        return [PIL.Image.fromarray(Preprocessed.of(image, geometry).image.pixels)], "as `preprocess` reshapes it"
    return [PIL.Image.fromarray(image.pixels)], "before its processor resizes it"


def _pictures(values: Floats, run: Run) -> list[Picture]:
    """Both sides' values go back through the file's mean and deviation, so that wrong ones show as other colours."""
    if values.ndim < 3 or values.shape[-3] != 3:
        return []
    mean, std = (run.trial.metadata[f"clip.vision.image_{key}"][:3] for key in ("mean", "std"))
    views = np.moveaxis(values.reshape(-1, *values.shape[-3:]), 1, -1)
    return [PIL.Image.fromarray(((view * std + mean) * 255).round().clip(0, 255).astype(np.uint8)) for view in views]
