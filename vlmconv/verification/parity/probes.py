"""Collects values on the way through an encoder, from the runtime's taps and from hooks in the model.

The places are `stem` (what enters block 0), `middle-N` (a block's FFN input), `block-N`, and `surplus` (a block beyond
the model's last). The two need not agree on the order of tiles or tokens, so a token of one is compared with the
nearest of the other.
"""

import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from vlmconv.core.tensor import Floats
from vlmconv.runtime.encoding import Taps
from vlmconv.verification.metrics import LIMIT, gap, relative_error, token_errors
from vlmconv.verification.nearest import nearest, sketch
from vlmconv.verification.parity.arithmetic import Arithmetic
from vlmconv.verification.parity.requests import GELU_TABLE, MIDDLE_TAP, tap_pattern
from vlmconv.verification.references.base import Inputs

#: The relative error at each place for which both sides gave values. The first place is `input`.
Errors = dict[str, float]

_SAMPLED_TOKENS = 384
_FEED_FORWARD = ("mlp", "feed_forward", "ffn", "fc1")
_IN_MEMORY = 1 << 26  # bytes


class Trace:
    """One pass's values at each place, as sketches."""

    def __init__(self) -> None:
        self._parts: dict[str, list[Floats]] = defaultdict(list)

    @property
    def places(self) -> list[str]:
        return list(self._parts)

    def sketches(self, place: str) -> Floats:
        return np.concatenate(self._parts[place])


class RuntimeTrace(Trace):
    """With `whole`, it also keeps each block's output, for a model to follow.

    `gain` undoes a file's shrinking of the residual stream.
    """

    def __init__(self, model: "ModelTrace", block_tap: str, added_blocks: int, whole: bool, gain: int = 1) -> None:
        super().__init__()
        self._model, self._added, self._gain = model, added_blocks, gain
        self._pattern, self._kinds = tap_pattern(block_tap), {block_tap: "block", MIDDLE_TAP: "middle"}
        self._spool = tempfile.SpooledTemporaryFile(_IN_MEMORY) if whole else None  # noqa: SIM115
        self._spans: dict[str, list[tuple[int, int]]] = defaultdict(list)
        if self._spool:
            weakref.finalize(self, self._spool.close)
        #: The preprocessed input.
        self.views: list[Floats] = []
        self.gelu_table = False

    @property
    def taps(self) -> Taps:
        return Taps(self._pattern, self._receive)

    def rows(self, place: str) -> Floats:
        assert self._spool
        parts = []
        for start, size in self._spans[place]:
            self._spool.seek(start)
            parts.append(np.frombuffer(self._spool.read(size), np.float32))
        return np.concatenate(parts).reshape(-1, self._model.widths[place])

    def errors(self, model: "ModelTrace") -> Errors:
        errors = {} if (error := self._input_error(model.inputs)) is None else {"input": error}
        shared = (place for place in model.places if place in self._parts)
        return errors | {place: _unordered_error(self.sketches(place), model.sketches(place)) for place in shared}

    def gaps(self, other: "RuntimeTrace") -> Errors:
        """The errors against another run of the runtime, which has its tokens in the same order."""
        pairs = {place: (self.sketches(place), other.sketches(place)) for place in other.places if place in self._parts}
        if self.views and other.views:
            pairs["input"] = self._pixels(), other._pixels()
        return {place: gap(*pair) for place, pair in pairs.items()}

    def _pixels(self) -> Floats:
        return np.concatenate([view.ravel() for view in self.views])

    def _input_error(self, inputs: Inputs) -> float | None:
        """Compares whole views if both sides have them, else only the spread of values, which patching keeps."""
        tensors = (value for value in inputs.values() if torch.is_tensor(value) and value.is_floating_point())
        if (tensor := next(tensors, None)) is None or not self.views:
            return None
        expected, actual, shape = tensor.float().numpy(), self._pixels(), self.views[0].shape[-3:]
        if expected.shape[-3:] == shape and all(view.shape[-3:] == shape for view in self.views):
            return _unordered_error(*(values.reshape(-1, np.prod(shape)) for values in (actual, expected)))
        return relative_error(_quantiles(actual), _quantiles(expected))

    def _receive(self, tap: str, values: Floats) -> None:
        if tap == "input":
            self.views.append(values)
        elif tap in GELU_TABLE:
            self.gelu_table = True
        elif (place := self._place(tap)) and 0 < (width := self._model.widths.get(place, 0)) <= values.shape[-1]:
            values = values[..., :width]  # A workaround may have widened the tower.
            values = values if self._gain == 1 else values * np.float32(self._gain)
            self._parts[place].append(sketch(values))
            if self._spool and not place.startswith("middle"):
                self._spans[place].append((self._spool.tell(), self._spool.write(values.tobytes())))

    def _place(self, tap: str) -> str | None:
        if tap == "stem":
            return None if self._added else tap
        kind, _, index = tap.rpartition("-")
        place = f"{self._kinds[kind]}-{int(index) - self._added}"
        return "surplus" if place == f"block-{len(self._model.blocks)}" else place


class ModelTrace(Trace):
    """With a `leader`, the model goes on from the runtime's value wherever its own lies within `reach` of that.

    Rounding then cannot add up from block to block, while any larger error flows on to the output.
    """

    def __init__(
        self,
        blocks: Sequence[nn.Module],
        inputs: Inputs,
        arithmetic: Arithmetic,
        leader: RuntimeTrace | None = None,
        reach: float = 0,
    ) -> None:
        super().__init__()
        self.blocks, self.inputs, self.arithmetic = blocks, inputs, arithmetic
        self._leader, self._reach = leader, reach
        self.widths: dict[str, int] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for index, block in enumerate(self.blocks):
                hooks.enter_context(block.register_forward_pre_hook(partial(self._entering, index), with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(partial(self._leaving, index)))
                if ffn := next((getattr(block, name) for name in _FEED_FORWARD if hasattr(block, name)), None):
                    hooks.enter_context(ffn.register_forward_pre_hook(partial(self._middle, index), with_kwargs=True))
            with self.arithmetic:
                yield
        # A block beyond the model's last must leave its output as it is.
        if (last := f"block-{len(self.blocks) - 1}") in self.widths:
            self._parts["surplus"], self.widths["surplus"] = self._parts[last], self.widths[last]

    def _entering(self, index: int, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.arithmetic.block = index
        if not index:
            self._keep("stem", (*args, *kwargs.values()))

    def _middle(self, index: int, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._keep(f"middle-{index}", (*args, *kwargs.values()))

    def _leaving(self, index: int, _: object, __: object, output: Any) -> None:
        self.arithmetic.block = None
        self._keep(f"block-{index}", output)

    def _keep(self, place: str, values: Any) -> None:
        values = values[0] if isinstance(values, tuple | list) else values
        if not torch.is_tensor(values):
            return
        rows = values.float().numpy().reshape(-1, values.shape[-1])
        self.widths[place] = rows.shape[1]
        self._parts[place].append(sketched := sketch(rows))
        if self._leader and place in self._leader.places and not place.startswith("middle"):
            theirs = self._leader.rows(place)[nearest(sketched, self._leader.sketches(place))]
            close = token_errors(theirs, rows) < self._reach
            # Preprocessing may differ at an edge, such as the last frame of audio, by what is nothing to the whole.
            close |= place == "stem" and relative_error(theirs, rows) < LIMIT
            values.copy_(torch.from_numpy(np.where(close[:, None], theirs, rows)).reshape(values.shape))


def _unordered_error(actual: Floats, expected: Floats) -> float:
    """Seeks partners for the side with fewer tokens, since the other may have views or padding of its own."""
    sample = np.random.default_rng(0).permutation(min(len(actual), len(expected)))[:_SAMPLED_TOKENS]
    if len(actual) <= len(expected):
        return relative_error(actual[sample], expected[nearest(actual[sample], expected)])
    return relative_error(actual[nearest(expected[sample], actual)], expected[sample])


def _quantiles(values: Floats) -> Floats:
    count = 2000
    return np.sort(values, axis=None).take(((np.arange(count) + 0.5) / count * values.size).astype(np.intp))
