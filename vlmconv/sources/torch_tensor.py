"""PyTorch tensors as lazy tensors. Whoever holds one has imported torch already."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from vlmconv.core.errors import SourceError
from vlmconv.core.tensor import Array, Tensor
from vlmconv.core.text import printable, quoted
from vlmconv.sources.stored_tensor import STORAGE, TYPE_NAMES
from vlmconv.sources.table import Table


class HeldTensor(Tensor):
    """A torch tensor on any device, or a numpy array. Only the piece that is asked for is copied to the CPU."""

    def __init__(self, name: str, values: Any) -> None:
        dtype = str(values.dtype).removeprefix("torch.")
        super().__init__(values.shape, TYPE_NAMES.get(dtype, dtype), name)
        self._values = values

    def read(self, start: int, stop: int) -> Array:
        values = self._values
        if start == stop:
            return np.empty(0, STORAGE[self.dtype])
        if self.shape:  # Cut first: flattening a strided tensor copies it.
            width = self.size // self.shape[0]
            values, offset = values[start // width : -(-stop // width)], start // width * width
            start, stop = start - offset, stop - offset
        if isinstance(values, np.ndarray):
            return np.ascontiguousarray(values.reshape(-1)[start:stop])
        import torch

        piece = values.detach().reshape(-1)[start:stop].cpu().clone(memory_format=torch.contiguous_format)
        octets: Array = piece.view(torch.uint8).numpy()
        return octets.view(STORAGE[self.dtype])


def held_tensors(state: Mapping[Any, Any], label: str) -> Mapping[str, Tensor]:
    """The arrays of a state dict; other entries, such as a step count, are left out."""

    def hold(name: str) -> Tensor:
        values = state[name]
        if getattr(values, "is_meta", False):
            fault = "holds no data, as when it is offloaded or sharded across processes. Gather the state dict first"
        elif hasattr(values, "full_tensor"):
            fault = "is sharded across processes. Gather the state dict first"
        elif str(getattr(values, "layout", "torch.strided")) != "torch.strided" or hasattr(
            values, "__tensor_flatten__"
        ):
            fault = f"is a {type(values).__name__} that is not a plain dense tensor"
        else:
            return HeldTensor(name, values)
        raise SourceError(f"{printable(label)}: tensor {quoted(name)} {fault}")

    names = (name for name, values in state.items() if isinstance(name, str) and hasattr(values, "shape"))
    return Table(dict.fromkeys(names), hold)
