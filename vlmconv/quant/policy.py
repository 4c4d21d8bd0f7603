"""What the user asks of the tensor types."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vlmconv.core.errors import UsageError
from vlmconv.core.text import quoted, suggestion
from vlmconv.mmproj.types import TYPES, TensorType

#: Each choice of `--outtype`, with llama.cpp's number for `general.file_type`.
FILE_TYPES = {
    "f32": 0, "f16": 1, "bf16": 32, "q8_0": 7, "q6_k": 18, "q5_k_m": 17, "q5_k": 16, "q5_1": 9, "q5_0": 8,
    "q4_k_m": 15, "q4_k": 14, "q4_1": 3, "q4_0": 2,
}  # fmt: skip
LOSSLESS = ("f32", "f16", "bf16")
OUTTYPES = ("auto", *FILE_TYPES)
#: A mix is a budget, in bits per matrix weight: just under what llama.cpp's mix of that name spends.
MIXES = {"q4_k_m": 5.25, "q5_k_m": 5.875}

#: The names that torch and trainers give the float types.
_SPELLINGS = {
    "fp16": "f16", "float16": "f16", "half": "f16", "bfloat16": "bf16", "fp32": "f32", "float32": "f32", "float": "f32",
}  # fmt: skip
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


@dataclass(frozen=True, init=False)
class Policy:
    """How tensors get their types. The arguments are those of `convert`, of the same names.

    `tensor_type` maps regular expressions to types; the first that matches a tensor's name wins.
    """

    outtype: str
    tensor_type: tuple[tuple[str, str], ...]
    #: Of the whole file, in bytes.
    max_size: int | None
    #: A folder of images or audio, or a saved calibration.
    calibrate: Path | None
    save_calibration: Path | None

    def __init__(
        self,
        outtype: str = "auto",
        tensor_type: Mapping[str, str] | Sequence[tuple[str, str]] = (),
        max_size: int | str | None = None,
        calibrate: str | os.PathLike[str] | None = None,
        save_calibration: str | os.PathLike[str] | None = None,
    ) -> None:
        pairs = tensor_type.items() if isinstance(tensor_type, Mapping) else tensor_type
        vars(self).update(
            outtype=type_name(outtype),
            tensor_type=tuple(map(_override, pairs)),
            max_size=None if max_size is None else parse_size(max_size),
            calibrate=None if calibrate is None else Path(os.path.expanduser(calibrate)),
            save_calibration=None if save_calibration is None else Path(os.path.expanduser(save_calibration)),
        )
        if self.outtype not in OUTTYPES:
            raise UsageError(f"unknown outtype {quoted(outtype)}; choose from {', '.join(OUTTYPES)}")
        if self.max_size is not None and self.outtype != "auto":
            raise UsageError("--max-size chooses the types itself; leave out either it or --outtype")
        if self.save_calibration and not self.calibrate:
            raise UsageError("--save-calibration keeps what --calibrate measures; add --calibrate DIR")

    @property
    def is_budget(self) -> bool:
        """Whether each matrix gets the type that serves a total size best."""
        return self.max_size is not None or self.outtype in MIXES

    def override(self, name: str) -> tuple[TensorType, str] | None:
        """The type that `tensor_type` gives a tensor, and the flag that says so."""
        for pattern, wanted in self.tensor_type:
            if re.search(pattern, name):
                return TYPES[wanted], f"--tensor-type {pattern}={wanted}"
        return None


def type_name(spelling: object) -> str:
    """The usual name of a type that may be written as in "FP16", "bfloat16" or "torch.float32"."""
    name = str(spelling).strip().lower().removeprefix("torch.")
    return _SPELLINGS.get(name, name)


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as "66M" and "1.2 GB", in powers of 1000, or "0.5GiB", of 1024."""
    match = re.fullmatch(r"(?=\.?[0-9])([0-9]{0,15})(?:\.([0-9]{1,9}))? *([kmg]i?)?b?", str(size).strip().lower())
    if not match:
        raise UsageError(
            f"--max-size is {quoted(size)}; give bytes, or a size such as 66M or 1.2G (powers of 1000) or 64MiB"
        )
    whole, fraction, unit = match.groups("")
    return int(int(whole + fraction) * _UNITS[unit] // 10 ** len(fraction))


def _override(pair: tuple[str, str]) -> tuple[str, str]:
    if isinstance(pair, str) or len(pair) != 2:
        raise UsageError("a Policy's tensor_type maps patterns to types, as in {'ffn_down': 'q8_0'}")
    pattern, name = str(pair[0]), type_name(pair[1])
    if name not in TYPES:
        raise UsageError(f"unknown tensor type {quoted(name)}.{suggestion(name, TYPES)}")
    try:
        re.compile(pattern)
    except re.error as error:
        raise UsageError(f"--tensor-type {quoted(pattern)} is not a regular expression: {error}") from None
    return pattern, name
