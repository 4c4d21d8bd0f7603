"""Measures the error on the way through an encoder, from the runtime's taps and from hooks in the model.

The two sides need not agree on the order of tiles or rows, so a row of one is held against the nearest
of the other. Rows are first projected to a few random directions, which keeps distances and saves memory.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from vlmconv.running.encoding import Taps
from vlmconv.tensor import Floats
from vlmconv.verification.metrics import relative_error
from vlmconv.verification.references.base import Inputs, Reference

_DIRECTIONS = 48
_SAMPLED_ROWS = 384
_FEED_FORWARD = ("mlp", "feed_forward", "ffn", "fc1")


class Probes:
    """Collects both sides' values under the names `stem`, `middle-N` (a block's FFN input), `block-N`, `surplus`."""

    def __init__(self, reference: Reference, added_blocks: int) -> None:
        self.blocks = reference.blocks()
        self._added = added_blocks
        self._kinds = {reference.block_tap: "block", "ffn_inp_normed": "middle"}
        self._actual: dict[str, list[Floats]] = defaultdict(list)
        self._expected: dict[str, list[Floats]] = defaultdict(list)
        self._widths: dict[str, int] = {}
        self.views: list[Floats] = []

    @contextmanager
    def watching_model(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for block in self.blocks[:1]:
                hooks.enter_context(block.register_forward_pre_hook(partial(self._entering, "stem"), with_kwargs=True))
            for index, block in enumerate(self.blocks):
                hooks.enter_context(block.register_forward_hook(partial(self._leaving, f"block-{index}")))
                if ffn := next((getattr(block, name) for name in _FEED_FORWARD if hasattr(block, name)), None):
                    hook = partial(self._entering, f"middle-{index}")
                    hooks.enter_context(ffn.register_forward_pre_hook(hook, with_kwargs=True))
            yield
        # A block beyond the model's last must leave its output as it is.
        if (last := f"block-{len(self.blocks) - 1}") in self._widths:
            self._expected["surplus"], self._widths["surplus"] = self._expected[last], self._widths[last]

    @property
    def taps(self) -> Taps:
        """For the runtime, which must run after the model."""
        return Taps(rf"input|stem|({'|'.join(self._kinds)})-\d+", self._receive)

    def error(self, name: str) -> float | None:
        """None unless both sides gave values."""
        if not self._actual.get(name) or not self._expected.get(name):
            return None
        return _unordered_error(np.concatenate(self._actual[name]), np.concatenate(self._expected[name]))

    def input_error(self, inputs: Inputs) -> float | None:
        """Compares whole views if both sides have them, else only the spread of values, which patching keeps."""
        tensors = (value for value in inputs.values() if torch.is_tensor(value) and value.is_floating_point())
        if (tensor := next(tensors, None)) is None or not self.views:
            return None
        expected, actual = tensor.float().numpy(), np.concatenate([view.ravel() for view in self.views])
        shape = self.views[0].shape[-3:]
        if expected.shape[-3:] == shape and all(view.shape[-3:] == shape for view in self.views):
            return _unordered_error(*(values.reshape(-1, np.prod(shape)) for values in (actual, expected)))
        return relative_error(_quantiles(actual), _quantiles(expected))

    def _entering(self, name: str, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._keep(name, (*args, *kwargs.values()))

    def _leaving(self, name: str, _: object, __: object, output: Any) -> None:
        self._keep(name, output)

    def _keep(self, name: str, values: Any) -> None:
        values = values[0] if isinstance(values, tuple | list) else values
        if torch.is_tensor(values):
            self._widths[name] = values.shape[-1]
            self._expected[name].append(_sketch(values.float().numpy()))

    def _receive(self, tap: str, values: Floats) -> None:
        if tap == "input":
            return self.views.append(values)
        kind, _, index = tap.partition("-")
        name = f"{self._kinds[kind]}-{int(index) - self._added}" if index else tap
        if name == f"block-{len(self.blocks)}":
            name = "surplus"
        width = self._widths.get(name)
        if width and values.shape[-1] >= width and not (tap == "stem" and self._added):
            self._actual[name].append(_sketch(values[..., :width]))  # A workaround may have widened the tower.


def _sketch(values: Floats) -> Floats:
    with np.errstate(all="ignore"):
        sketch: Floats = values.reshape(-1, values.shape[-1]) @ _projection(values.shape[-1])
    return sketch


@lru_cache(4)
def _projection(width: int) -> Floats:
    return np.random.default_rng(width).standard_normal((width, _DIRECTIONS), np.float32)


def _unordered_error(actual: Floats, expected: Floats) -> float:
    """Seeks partners for the side with fewer rows, since the other may have views or padding of its own."""
    sample = np.random.default_rng(0).permutation(min(len(actual), len(expected)))[:_SAMPLED_ROWS]
    if len(actual) <= len(expected):
        return relative_error(actual[sample], expected[_nearest(actual[sample], expected)])
    return relative_error(actual[_nearest(expected[sample], actual)], expected[sample])


def _nearest(rows: Floats, candidates: Floats) -> Any:
    """For each row, the index of the closest candidate."""
    wide = candidates.astype(np.float64)
    with np.errstate(all="ignore"):
        return (np.einsum("ij,ij->i", wide, wide) - 2 * rows @ wide.T).argmin(axis=1)


def _quantiles(values: Floats) -> Floats:
    count = 2000
    return np.sort(values, axis=None).take(((np.arange(count) + 0.5) / count * values.size).astype(np.intp))
