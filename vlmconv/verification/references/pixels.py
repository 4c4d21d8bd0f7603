"""For references that write their image processor out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import PIL.Image
import torch
from numpy.typing import ArrayLike


def normalized(picture: PIL.Image.Image | ArrayLike, settings: Mapping[str, Any]) -> torch.Tensor:
    """Channels first, scaled and shifted as a processor with these settings does it; by default to -1 to 1."""
    values = np.asarray(picture, np.float64)
    if settings.get("do_rescale", True):
        values = values * settings.get("rescale_factor", 1 / 255)
    if settings.get("do_normalize", True):
        values = (values - settings.get("image_mean", 0.5)) / settings.get("image_std", 0.5)
    return torch.from_numpy(values).float().permute(2, 0, 1)
