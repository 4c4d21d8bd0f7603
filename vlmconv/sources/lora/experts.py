"""LoRA on the stacked experts of a mixture, as PEFT's `target_parameters` trains it.

In memory, a block has two stacks: `gate_up_proj`, (experts, 2 * ffn, width), and `down_proj`, (experts, width, ffn).
A checkpoint holds them so, or transposed, or as three matrices for each expert. PEFT's names do not tell which
stack a pair of factors is for, and its releases differ in which side they take for the input, so shapes decide both.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vlmconv.core.errors import SourceError
from vlmconv.core.tensor import Array, Tensor, widen
from vlmconv.core.text import printable
from vlmconv.sources import limits
from vlmconv.sources.checkpoint import Adapter
from vlmconv.sources.derived import PreparedCache
from vlmconv.sources.history import AdaptedTensor
from vlmconv.sources.lora.merge import MergedMatrix, misfit

GATE_UP, DOWN = "gate_up_proj", "down_proj"
#: The names of one expert's gate, up and down.
_SINGLE = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_MEMBER = re.compile(
    r"(?P<module>.+\.experts)\.(?:(?P<stack>gate_up_proj|down_proj)|(?P<expert>[0-9]+)\.(?P<matrix>\w+)\.weight)"
)
_TARGET = re.compile(r"(?P<module>.+\.experts)(?:\.base_layer)*\.weight")


def experts_module(target: str) -> str | None:
    """The module of experts that an adapter's target stands for a stack of."""
    return match["module"] if (match := _TARGET.fullmatch(target)) else None


def member_of(name: str) -> str | None:
    """The module of experts that a checkpoint's tensor belongs to."""
    return match["module"] if ".experts." in name and (match := _MEMBER.fullmatch(name)) else None


@dataclass(frozen=True)
class _Update:
    """A is (experts * rank, one side) and B is (the other side, rank * experts)."""

    a: Tensor
    b: Tensor
    scale: float
    #: Whether A lies along an expert's outputs.
    is_transposed: bool


class Experts:
    """One block's experts. `targets` are the adapter's names for its stacks."""

    def __init__(
        self, base: Mapping[str, Tensor], module: str, adapter: Adapter, targets: Sequence[str], recent: PreparedCache
    ) -> None:
        self._base, self._module, self._adapter, self._targets, self._recent = base, module, adapter, targets, recent
        self._matrices = next(
            (names for names in _SINGLE if all(self._single(0, name) in base for name in names)), None
        )

    def exist(self) -> bool:
        return bool(self._matrices) or all(f"{self._module}.{stack}" in self._base for stack in (GATE_UP, DOWN))

    def merged(self, name: str) -> Tensor:
        match, tensor = _MEMBER.fullmatch(name), self._base[name]
        assert match
        count, width, ffn, is_transposed = self._sizes
        if stack := match["stack"]:
            if (update := self.updates.get(stack)) is None:
                return tensor
            matrices = (tensor.slice(expert, expert + 1).reshape(*tensor.shape[1:]) for expert in range(count))
            merged = [
                MergedMatrix(matrix, *self._factors(update, expert, is_transposed), update.scale, self._recent)
                for expert, matrix in enumerate(matrices)
            ]
            return _Stack(merged, tensor.origin)
        if not self._matrices or match["matrix"] not in self._matrices:
            return tensor
        role = self._matrices.index(match["matrix"])
        if (update := self.updates.get(DOWN if role == 2 else GATE_UP)) is None:
            return tensor
        if tensor.shape != ((width, ffn) if role == 2 else (ffn, width)) or int(match["expert"]) >= count:
            raise misfit(self._adapter, update.b, tensor)
        left, right = self._factors(update, int(match["expert"]), False)
        left = left if role == 2 else left.slice(role * ffn, (role + 1) * ffn)
        return MergedMatrix(tensor, left, right, update.scale, self._recent)

    @cached_property
    def updates(self) -> dict[str, _Update]:
        adapter, (count, width, ffn, _) = self._adapter, self._sizes
        shapes = {GATE_UP: (2 * ffn, width), DOWN: (width, ffn)}
        pairs, sides = {}, set()
        for parts in map(adapter.parts, self._targets):
            a, b = parts.get("A"), parts.get("B")
            if parts.keys() != {"A", "B"} or a is None or b is None or len(a.shape) != 2 or len(b.shape) != 2:
                raise SourceError(f"{adapter.label} has no plain lora_A and lora_B for {printable(self._module)}")
            outer = (b.shape[0], a.shape[1])
            stack = next((stack for stack, shape in shapes.items() if outer in (shape, shape[::-1])), None)
            rank, rest = divmod(a.shape[0], count)
            if stack is None or stack in pairs or rest or b.shape[1] != a.shape[0] or not 0 < rank <= limits.LORA_RANK:
                raise misfit(adapter, a, self._first)
            pairs[stack] = a, b, adapter.scale(a, rank, stack)
            sides |= {outer != shapes[stack]} if outer[0] != outer[1] else set()
        if len(sides) != 1:
            raise SourceError(
                f"{adapter.label} adapts square experts in {printable(self._module)}, so nothing tells their inputs "
                "from their outputs. Merge it with peft first"
            )
        return {stack: _Update(*pair, *sides) for stack, pair in pairs.items()}

    @property
    def _first(self) -> Tensor:
        return self._base[self._single(0, self._matrices[0]) if self._matrices else f"{self._module}.{GATE_UP}"]

    @cached_property
    def _sizes(self) -> tuple[int, int, int, bool]:
        """The number of experts, the model's width, an expert's, and whether the stacks are stored transposed."""
        first = self._first
        if self._matrices and len(first.shape) == 2:
            count = 1
            while self._single(count, self._matrices[0]) in self._base:
                count += 1
            return count, first.shape[1], first.shape[0], False
        if not self._matrices and len(first.shape) == 3:
            (count, rows, columns), down = first.shape, self._base[f"{self._module}.{DOWN}"].shape
            if down == (count, columns, rows / 2):
                return count, columns, rows // 2, False
            if down == (count, columns / 2, rows):
                return count, rows, columns // 2, True
        raise first.misfit("that does not fit the other matrices of its experts")

    def _single(self, expert: int, matrix: str) -> str:
        return f"{self._module}.{expert}.{matrix}.weight"

    def _factors(self, update: _Update, expert: int, is_transposed: bool) -> tuple[Tensor, Tensor]:
        """The left and the right factor of one expert's matrix, as it is stored."""
        count = self._sizes[0]
        rank = update.a.shape[0] // count
        a, b = update.a.slice(expert * rank, (expert + 1) * rank), _ExpertColumns(update.b, expert, count, self._recent)
        return (b, a) if update.is_transposed == is_transposed else (a.permute(1, 0), b.permute(1, 0))


class _ExpertColumns(Tensor):
    """One expert's part of B, in which the experts' columns take turns."""

    def __init__(self, whole: Tensor, expert: int, count: int, recent: PreparedCache) -> None:
        super().__init__((whole.shape[0], whole.shape[1] // count), "F32", whole.origin, [whole], streams=False)
        self._expert, self._count, self._recent = expert, count, recent

    def read(self, start: int, stop: int) -> Array:
        [whole] = self.inputs
        values = self._recent.get(id(whole), lambda: whole.read(0, whole.size))
        return widen(values[self._expert :: self._count][start:stop].copy(), whole.dtype)


class _Stack(AdaptedTensor):
    def __init__(self, matrices: Sequence[Tensor], origin: str) -> None:
        super().__init__((len(matrices), *matrices[0].shape), "F32", origin, matrices)
        self._step = matrices[0].size

    def read(self, start: int, stop: int) -> Array:
        pieces = [matrix.read(low, high) for matrix, low, high in self._pieces(start, stop)]
        return pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, np.float32), *pieces])

    def _leaves(self, start: int, stop: int) -> Iterator[tuple[Tensor, int, int]]:
        for matrix, low, high in self._pieces(start, stop):
            yield from matrix._leaves(low, high)

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[Tensor, int, int]]:
        for expert in range(start // self._step, -(-stop // self._step)):
            at = expert * self._step
            yield self.inputs[expert], max(start - at, 0), min(stop - at, self._step)
