"""Reaches into the original model's arithmetic, whichever modules or functions its code uses."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_CONVOLUTIONS = frozenset({"conv1d", "conv2d", "conv3d"})
_PRODUCTS = _CONVOLUTIONS | {"linear", "matmul", "__matmul__", "bmm", "einsum"}


class Arithmetic(TorchFunctionMode):
    """Notes the largest output of any product. On request it also rounds as ggml does on the CPU, even in F32 files."""

    def __init__(self, *, half_convolutions: bool = False, gelu_table: bool = False) -> None:
        super().__init__()
        self._half_convolutions, self._gelu_table = half_convolutions, gelu_table
        #: The block that is running, which its hooks keep up to date.
        self.block: int | None = None
        self.largest = 0.0
        self.largest_in: int | None = None

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name == "gelu" and self._gelu_table and self.block is not None:
            return torch.where(args[0] >= 10, args[0], _half(functional.gelu(_half(args[0]), approximate="tanh")))
        if name in _CONVOLUTIONS and self._half_convolutions:
            args = (_half(args[0]), *args[1:])
        output = function(*args, **kwargs or {})
        if name in _PRODUCTS and output.numel():
            least, most = torch.aminmax(output)
            if (peak := max(-float(least), float(most))) > self.largest:
                self.largest, self.largest_in = peak, self.block
        return output


def _half(values: torch.Tensor) -> torch.Tensor:
    return values.half().float()
