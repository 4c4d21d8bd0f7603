"""llama-imatrix's mean squared inputs of each matrix, as weights for the search of its scales."""

import os
import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np

from vlmconv.core.errors import FormatError
from vlmconv.core.tensor import Array, Bytes, Floats, Tensor
from vlmconv.core.text import printable
from vlmconv.mmproj.reader import MAGIC, read_gguf
from vlmconv.mmproj.types import TensorType
from vlmconv.quant.encoding import encode

#: Matrices that a converter may have joined: the name of the whole, and how many parts of the same size follow in it.
#: None stands for the first part.
JOINED = {
    "attn_q": ("attn_qkv", None),
    "attn_k": ("attn_qkv", 1),
    "attn_v": ("attn_qkv", 0),
    "attn_qkv": ("attn_qkv_gate", None),
    "attn_gate": ("attn_qkv_gate", 0),
    "ssm_beta": ("ssm_beta_alpha", None),
    "ssm_alpha": ("ssm_beta_alpha", 0),
    "ffn_gate_exps": ("ffn_gate_up_exps", None),
    "ffn_up_exps": ("ffn_gate_up_exps", 0),
}
#: Of the mean. A column that the calibration text never reached must not be given up.
_LEAST_WEIGHT = 1e-4


class Imatrix:
    """Only the proportions within one matrix count, so the numbers of tokens are not needed."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.expanduser(path))
        try:
            with open(self.path, "rb") as file:
                is_gguf = file.read(len(MAGIC)) == MAGIC
            self._sums = _read_gguf(self.path) if is_gguf else _read_legacy(self.path)
        except OSError as error:
            raise FormatError(f"cannot read the imatrix {printable(str(path))}: {error.strerror}") from None
        except (struct.error, ValueError):
            self._sums = {}
        if not self._sums:
            raise FormatError(f"{printable(str(path))} is not an imatrix, or is cut short. Make one with llama-imatrix")

    def sums(self, name: str) -> Tensor | None:
        """Parts of a joined matrix have the same inputs."""
        block, _, module = name.removesuffix(".weight").rpartition(".")
        others = [JOINED[module][0]] if module in JOINED else []
        others += [part for part, (whole, _) in JOINED.items() if whole == module]
        names = (name, *(f"{block}.{other}.weight" for other in others))
        return next((self._sums[each] for each in names if each in self._sums), None)

    def encoder(self, tensor: Tensor, type_: TensorType, sums: Tensor) -> Callable[[int, int], Bytes]:
        """Each expert has weights of its own."""
        rows, width = tensor.shape[-2:]

        def encoded(first: int, last: int) -> Bytes:
            parts = []
            for expert in range(first // rows, -(-last // rows)):
                start, stop = max(first, expert * rows), min(last, (expert + 1) * rows)
                weights = self._weights(sums.floats(expert * width, (expert + 1) * width), sums.origin)
                parts.append(
                    encode(tensor.read(start * width, stop * width).reshape(-1, width), tensor.dtype, type_, weights)
                )
            return parts[0] if len(parts) == 1 else np.concatenate(parts)

        return encoded

    def _weights(self, sums: Floats, name: str) -> Floats | None:
        if not np.isfinite(sums).all() or sums.min() < 0:
            raise FormatError(f"{self.path} holds NaN, infinity or negative sums for {printable(name)}. Make it again")
        mean = np.cumsum(sums, dtype=np.float64)[-1] / len(sums)  # A running sum has one order on every CPU.
        return np.maximum(sums.astype(np.float64) / mean, _LEAST_WEIGHT).astype(np.float32) if mean else None


def _read_gguf(path: Path) -> dict[str, Tensor]:
    file = read_gguf(path)
    if file.truncation:
        raise FormatError(f"cannot read {path}: {file.truncation}")
    return {name.removesuffix(".in_sum2"): sums for name, sums in file.tensors.items() if name.endswith(".in_sum2")}


def _read_legacy(path: Path) -> dict[str, Tensor]:
    """imatrix.dat: a count, and for each matrix its name, a number of calls, and the values."""
    found: dict[str, Tensor] = {}
    size = path.stat().st_size
    with open(path, "rb") as file:
        for _ in range(*struct.unpack("<I", file.read(4))):
            name = file.read(min(*struct.unpack("<I", file.read(4)), 256)).decode()
            _, count = struct.unpack("<II", file.read(8))
            found[name] = _Stored(path, file.tell(), count, name)
            if not count or file.seek(4 * count, os.SEEK_CUR) > size:
                return {}
    return found


class _Stored(Tensor):
    def __init__(self, path: Path, offset: int, count: int, name: str) -> None:
        super().__init__((count,), "F32", name)
        self._path, self._offset = path, offset

    def read(self, start: int, stop: int) -> Array:
        return np.fromfile(self._path, "<f4", stop - start, offset=self._offset + 4 * start)
