"""Gives each tensor a type and a reason, from its role in the runtime and from the policy."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from vlmconv.core.findings import Findings
from vlmconv.core.tensor import Tensor
from vlmconv.core.text import quoted, some
from vlmconv.mmproj.contents import Contents, Draft, Entry
from vlmconv.mmproj.metadata import string, u32
from vlmconv.mmproj.reader import GgufTensor
from vlmconv.mmproj.types import BF16, F16, F32, Q4_1, Q4_K, Q5_1, Q5_K, Q6_K, Q8_0, TYPES, Role, TensorType
from vlmconv.projectors.graphs import roles
from vlmconv.projectors.rewrites import pad_ffn
from vlmconv.quant.auto import auto_type
from vlmconv.quant.bounds import Overflows
from vlmconv.quant.budget import fit_budget
from vlmconv.quant.conditioning import padded_width, plain_ffns
from vlmconv.quant.gptq import Rounded
from vlmconv.quant.policy import FILE_TYPES, Policy
from vlmconv.quant.shrinking import shrunk
from vlmconv.sources import is_adapted

if TYPE_CHECKING:
    from vlmconv.quant.calibration_file import Calibration

#: For rows that do not fill blocks of 256: the smallest type with blocks of 32 that is no less accurate.
_NEAREST = {Q4_K: Q4_1, Q5_K: Q5_1, Q6_K: Q8_0}
#: Under a budget, an FFN is padded for the K types only if it grows by no more than this; they save about as much.
_WORTHWHILE_PADDING = 1.03
#: The number of weights up to which a scratch file is F32.
_F32_LIMIT = 10**9


def unquantized_type(tensors: Iterable[Tensor]) -> TensorType:
    """The type of a scratch file: F32, whose products do not round their inputs, or F16 for a large model."""
    return F32 if sum(tensor.size for tensor in tensors) <= _F32_LIMIT else F16


def assign(
    draft: Draft,
    policy: Policy,
    findings: Findings,
    overflows: Overflows | None = None,
    calibration: Calibration | None = None,
    locked_type: str | None = None,
) -> tuple[str, Contents]:
    """The outtype, with `auto` resolved, and the typed contents.

    `overflows` is what a pass over the weights found. `locked_type` is what a lock recorded for `auto`.
    """
    role_of, overflows = roles(draft.metadata, draft.tensors), overflows or Overflows()
    outtype = _outtype(draft, policy, role_of, locked_type, findings)
    chooser = _Chooser(policy, outtype, role_of, draft.tensors, overflows, findings)
    tensors = calibration.rewrites.apply(draft.tensors) if calibration else dict(draft.tensors)
    for block in plain_ffns(draft.metadata, tensors):
        down = f"{block}.ffn_down.weight"
        if (width := padded_width(tensors[down], chooser.block_size(down))) != tensors[down].shape[1]:
            tensors |= pad_ffn(tensors, block, width)
    if overflows.shrink:
        draft = shrunk(Draft(draft.metadata, tensors))
        tensors = dict(draft.tensors)
        findings.note("scaled the tower's activations down by a power of two, so that no GPU overflows in F16")
    metadata = {**draft.metadata, "general.file_type": u32(0), "general.quantization_version": u32(2)}
    if policy.calibrate:  # Sizes are checked before measuring too, with a placeholder for the digest.
        metadata["vlmconv.calibration"] = string(calibration.digest if calibration else "0" * 64)
    contents = Contents.of(metadata, [chooser.entry(name, tensor) for name, tensor in tensors.items()])
    if policy.is_budget:
        free = [name for name in tensors if chooser.is_free(name)]
        contents = fit_budget(contents, free, policy, calibration.errors if calibration else {}, findings)
    chooser.report()
    entries = [_with_encoder(entry, calibration) for entry in contents.entries]
    file_type = outtype if outtype in FILE_TYPES else _commonest(entries)
    metadata["general.file_type"] = u32(FILE_TYPES[file_type])
    return "mixed" if policy.max_size is not None else outtype, Contents.of(metadata, entries)


def _outtype(
    draft: Draft, policy: Policy, role_of: Mapping[str, Role], locked_type: str | None, findings: Findings
) -> str:
    if policy.outtype != "auto" or policy.is_budget:
        return policy.outtype
    if all(isinstance(tensor, GgufTensor) for tensor in draft.tensors.values()):
        return "mixed"
    chosen = auto_type(draft, role_of)
    if locked_type not in (None, chosen):
        findings.warn(f"the lock keeps {locked_type}, though auto gives {chosen}; `vlmconv lock --upgrade` takes that")
    return locked_type or chosen


@dataclass
class _Chooser:
    """The rules for one tensor at a time. Matrices that a budget will settle are left in F16."""

    policy: Policy
    outtype: str
    roles: Mapping[str, Role]
    #: Before padding and calibration.
    originals: Mapping[str, Tensor]
    overflows: Overflows
    findings: Findings

    def is_free(self, name: str) -> bool:
        settled = name in self.overflows.weights or name in self.overflows.sums or self.policy.override(name)
        return self.roles.get(name) is Role.MATRIX and not settled

    def block_size(self, down: str) -> int:
        """The block that an FFN's width should fill."""
        if self.roles.get(down) is not Role.MATRIX:
            return 1
        if override := self.policy.override(down):
            return override[0].block
        if self.policy.is_budget:
            matrix = self.originals[down]
            return 256 if padded_width(matrix, 256) <= _WORTHWHILE_PADDING * matrix.shape[1] else 32
        return TYPES.get(self.outtype, F16).block

    def entry(self, name: str, tensor: Tensor) -> Entry:
        if override := self.policy.override(name):
            type_, reason = override
            self._check_override(name, tensor, type_, reason)
        else:
            type_, reason = self._by_role(name, tensor)
            if self._keeps_update(name):
                type_, reason = F16, "changed by an adapter, whose update bf16 would round away"
                self.findings.note("matrices that an adapter changed are f16, since bf16 would round its update away")
            if name in self.overflows.sums:
                type_, reason = F32 if self._keeps_update(name) else BF16, "its sums can exceed f16 on a GPU"
                self.findings.note("matrices whose sums can exceed f16 on a GPU have a type that is summed in f32")
        if name in self.overflows.weights:
            type_, reason = F32, "a value is too large for a smaller type"
        if tensor.shape[-1:] != (unpadded := self.originals[name].shape[-1:]) and len(tensor.shape) > 1:
            reason += f"; rows padded from {unpadded[0]}"
        return Entry(name, type_, reason, tensor)

    def report(self) -> None:
        for pattern, _ in self.policy.tensor_type:
            if not any(re.search(pattern, name) for name in self.originals):
                self.findings.problem(
                    f"--tensor-type {quoted(pattern)} matches no tensor; --dry-run without it lists their names"
                )
        if self.overflows.weights:
            self.findings.warn(f"kept in f32, because a value would overflow: {some(sorted(self.overflows.weights))}")

    def _keeps_update(self, name: str) -> bool:
        """Whether `auto` would round a matrix to bf16, whose step is larger than most updates."""
        original = self.originals[name]
        rounds = self.policy.outtype == "auto" and self.outtype == "bf16" and original.dtype != "BF16"
        return rounds and self.roles.get(name) is Role.MATRIX and is_adapted(original)

    def _by_role(self, name: str, tensor: Tensor) -> tuple[TensorType, str]:
        original, role, wanted = self.originals[name], self.roles.get(name), TYPES.get(self.outtype, F16)
        if isinstance(original, GgufTensor):
            if role is None:
                return _kept(original, tensor), "as it was, since its use is unknown"
            if self.outtype == "mixed" and role.allows(original.type):
                return _kept(original, tensor), "as it was"
        if role in (None, Role.ELEMENTWISE, Role.LOOKUP, Role.PRECISE_CONVOLUTION):
            return F32, (role or Role.ELEMENTWISE).value
        assert role
        if role is not Role.MATRIX:
            return F32 if wanted == F32 and role is not Role.CONVOLUTION_1D else F16, role.value
        if wanted.fits(tensor.shape):
            return wanted, role.value
        nearest = _NEAREST.get(wanted, F16)
        return nearest if nearest.fits(tensor.shape) else F16, f"rows of {tensor.shape[-1]} do not fill {wanted} blocks"

    def _check_override(self, name: str, tensor: Tensor, type_: TensorType, flag: str) -> None:
        role, problem = self.roles.get(name, Role.ELEMENTWISE), self.findings.problem
        if name not in self.roles and type_ != F32:
            problem(f"{flag} matches {name}, whose use in the runtime is unknown, so that only f32 is safe; narrow it")
        elif not role.allows(type_):
            problem(f"{flag} matches {name} ({role.value}), on which the runtime aborts as {type_}; narrow it")
        elif not type_.fits(tensor.shape):
            problem(f"{flag} matches {name}, whose rows of {tensor.shape[-1]} are not a multiple of {type_.block}")
        elif name in self.overflows.weights:
            problem(f"{flag} matches {name}, which holds a value too large for {type_}; choose bf16 or f32")
        elif name in self.overflows.sums:
            self.findings.warn(f"{flag} matches {name}, whose sums can overflow on a GPU; give it bf16 first")


def _kept(original: GgufTensor, tensor: Tensor) -> TensorType:
    return original.type if tensor is original or original.type.name in TYPES else F16


def _with_encoder(entry: Entry, calibration: Calibration | None) -> Entry:
    """Blocks that are already of their type are copied, as rounding them again would add error."""
    tensor, width = entry.tensor, entry.shape[-1]
    if isinstance(tensor, GgufTensor) and tensor.type == entry.type and entry.type not in (F32, F16, BF16):
        return replace(entry, encoder=lambda first, last: tensor.raw(first * width, last * width))
    if calibration and entry.type.block > 1 and entry.name in calibration.inputs:
        rounded = Rounded(tensor, calibration.inputs[entry.name], entry.type)
        return replace(entry, tensor=rounded, encoder=rounded.encode)
    return entry


def _commonest(entries: Collection[Entry]) -> str:
    sizes: Counter[str] = Counter()
    for entry in entries:
        sizes[entry.type.name] += entry.tensor.size
    return max(FILE_TYPES, key=sizes.__getitem__)
