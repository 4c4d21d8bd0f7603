"""Telling an MLX save from an ordinary one.

MLX tools move the channel axis of convolutions, rename modules and fold offsets into norms, differently for each
family and release. A folded norm cannot be seen in the file, so such a save is refused and not undone.
"""

from collections.abc import Mapping
from typing import Any

from vlmconv.core.errors import SourceError
from vlmconv.core.tensor import Tensor
from vlmconv.core.text import printable, shape_text


def mlx_refusal(what: str, evidence: str) -> SourceError:
    return SourceError(
        f"{what} was saved by MLX ({evidence}), which changes convolution axes and norm weights. "
        "Convert the original PyTorch checkpoint instead"
    )


def is_mlx_config(config: Mapping[str, Any]) -> bool:
    section = config.get("quantization")
    return isinstance(section, Mapping) and "bits" in section and "group_size" in section


def refuse_mlx_kernel(tensor: Tensor, label: str) -> None:
    shape = tensor.shape
    patches = len(shape) in (4, 5) and "patch" in tensor.origin and shape[-1] == 3 != shape[1]
    depthwise = len(shape) == 3 and "depthwise" in tensor.origin and shape[-1] == 1 != shape[1]
    if (patches and shape[-2] == shape[-3]) or depthwise:
        raise mlx_refusal(printable(label), f"{printable(tensor.origin)} {shape_text(shape)} has its channels last")
