"""Chooses each tensor's type from its role in the runtime, and says why."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from vlmconv.errors import UsageError
from vlmconv.findings import Findings
from vlmconv.mmproj.contents import Contents, Draft, Entry
from vlmconv.mmproj.graphs import roles
from vlmconv.mmproj.metadata import u32
from vlmconv.mmproj.types import BF16, F16, F32, TYPES, Role, TensorType
from vlmconv.tensor import Tensor
from vlmconv.text import quoted, some, suggestion

#: Each choice of `--outtype`, with llama.cpp's number for `general.file_type`.
FILE_TYPES = {"f32": 0, "f16": 1, "bf16": 32, "q8_0": 7}
OUTTYPES = ("auto", *FILE_TYPES)


@dataclass(frozen=True)
class Policy:
    """How tensors get their types. `tensor_type` holds (regex, type) pairs; the first that matches a name wins."""

    outtype: str = "auto"
    tensor_type: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        if self.outtype not in OUTTYPES:
            raise UsageError(f"unknown outtype {quoted(self.outtype)}; choose from {', '.join(OUTTYPES)}")
        for pattern, name in self.tensor_type:
            if name not in TYPES:
                raise UsageError(f"unknown tensor type {quoted(name)}.{suggestion(name, TYPES)}")
            try:
                re.compile(pattern)
            except re.error as error:
                raise UsageError(f"--tensor-type {quoted(pattern)} is not a regular expression: {error}") from None


def assign(draft: Draft, policy: Policy, findings: Findings, overflowed: Collection[str] = ()) -> tuple[str, Contents]:
    """The outtype, with `auto` resolved, and the typed contents. `overflowed` names tensors that need a wider type."""
    role_of = roles(draft.metadata, draft.tensors)
    outtype = _auto(draft.tensors, role_of) if policy.outtype == "auto" else policy.outtype
    entries = []
    for name, tensor in draft.tensors.items():
        role = role_of.get(name, Role.ELEMENTWISE)
        type_, reason = _by_role(role, tensor, TYPES[outtype])
        for pattern, wanted in policy.tensor_type:
            if re.search(pattern, name):
                type_, reason = TYPES[wanted], f"--tensor-type {pattern}={wanted}"
                _check_override(name, tensor, role, type_, reason, name in overflowed, findings)
                break
        if name in overflowed:
            type_, reason = F32, f"a value overflows {type_}"
        entries.append(Entry(name, type_, reason, tensor))
    for pattern, _ in policy.tensor_type:
        if not any(re.search(pattern, name) for name in draft.tensors):
            findings.problem(
                f"--tensor-type {quoted(pattern)} matches no tensor; --dry-run without it lists their names"
            )
    if overflowed:
        findings.warn(f"kept in f32, because a value would overflow {outtype}: {some(sorted(overflowed))}")
    metadata = {**draft.metadata, "general.file_type": u32(FILE_TYPES[outtype]), "general.quantization_version": u32(2)}
    return outtype, Contents.of(metadata, entries)


def _by_role(role: Role, tensor: Tensor, wanted: TensorType) -> tuple[TensorType, str]:
    if role in (Role.ELEMENTWISE, Role.LOOKUP):
        return F32, role.value
    if role is Role.CONVOLUTION_1D:
        return F16, role.value
    if role is not Role.MATRIX:
        return F32 if wanted == F32 else F16, role.value
    if not wanted.fits(tensor.shape):
        return F16, f"rows of {tensor.shape[-1]} do not fill {wanted} blocks"
    return wanted, role.value


def _check_override(
    name: str, tensor: Tensor, role: Role, type_: TensorType, flag: str, overflows: bool, findings: Findings
) -> None:
    if not role.allows(type_):
        findings.problem(f"{flag} matches {name} ({role.value}), on which the runtime aborts as {type_}; narrow it")
    elif not type_.fits(tensor.shape):
        findings.problem(f"{flag} matches {name}, whose rows of {tensor.shape[-1]} are no multiple of {type_.block}")
    elif overflows:
        findings.problem(f"{flag} matches {name}, which holds a value too large for {type_}; choose bf16 or f32")


def _auto(tensors: Mapping[str, Tensor], role_of: Mapping[str, Role]) -> str:
    """bf16 for BF16 weights, also where a save has widened them to F32; else f16."""
    matrices = [tensors[name] for name in sorted(role_of) if role_of[name] is Role.MATRIX]
    stored = [leaf for matrix in matrices for leaf, _, _ in matrix.leaves()]
    sizes: Counter[str] = Counter()
    for leaf in stored:
        sizes[leaf.dtype] += leaf.size
    dtype = max(sorted(sizes), key=sizes.__getitem__, default="F16")
    if dtype == "F32":
        largest = max((leaf for leaf in stored if leaf.dtype == "F32"), key=lambda leaf: leaf.size)
        sample = largest.floats(0, min(largest.size, 4096))
        dtype = "F16" if (sample.view(np.uint32) & 0xFFFF).any() else "BF16"
    return (BF16 if dtype == "BF16" else F16).name
