"""Compares a text model's weights with vlmconv's own fresh conversion. A coarse type can hide a fault in answers."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from vlmconv.errors import VlmconvError
from vlmconv.exporting.text_model import TextModel
from vlmconv.findings import Findings
from vlmconv.mmproj.types import TensorType
from vlmconv.sources import Checkpoint
from vlmconv.tensor import Tensor
from vlmconv.text import counted, natural_key, printable, some
from vlmconv.text_models import architecture_of, draft_text_model
from vlmconv.verification.results import Diagnosis, TextWeights
from vlmconv.verification.verdict import Measurements, Parity, decide

_PIECE = 1 << 22  # elements
#: The standard error up to which the share of an adapter in the weights can be told to be 0 or 1.
_SHARP = 0.125


@dataclass(frozen=True)
class _Sums:
    """Squared norms of one tensor's expected values, its error and the adapter's update, and the last two's product."""

    expected: float
    error: float
    update: float
    along: float
    size: int


def compare_weights(text: TextModel, has_lora: bool, checkpoint: Checkpoint) -> tuple[TextWeights | None, list[str]]:
    """The check, and what it left out. Beside a LoRA GGUF, the text model is to hold the base's weights."""
    if architecture_of(checkpoint) != text.architecture:
        return None, [f"The text weights: vlmconv does not write this model as {printable(text.architecture)} itself."]
    if has_lora and not checkpoint.adapters:
        return None, ["The text weights: the source has no adapter, so the base of the LoRA GGUF is not known."]
    try:
        tuned = draft_text_model(checkpoint, Findings()).tensors
        base = draft_text_model(checkpoint.unmerged, Findings()).tensors if checkpoint.adapters else tuned
    except VlmconvError as error:
        return None, [f"The text weights: {' '.join(str(error).split())[:300]}."]
    expected, other = (base, tuned) if has_lora else (tuned, base)
    sums = _measure(text, expected, other)
    errors = {name: math.sqrt(each.error / max(each.expected, 1e-300)) for name, each in sums.items()}
    off = [name for name in sorted(errors, key=natural_key) if not errors[name] <= _limit(text.tensors[name].type)]
    deviations, gaps = [], []
    if off:
        listed = some((f"{name} by {errors[name]:.2g}" for name in off), 3)
        deviations.append(f"{len(off)} of {len(sums)} tensors differ by more than their types round: {listed}.")
    if update := sum(each.update for each in sums.values()):
        # Rounding errors cancel along the update, so it shows even where it is far smaller than they are.
        share = sum(each.along for each in sums.values()) / update
        if math.sqrt(sum(each.error / each.size * each.update for each in sums.values())) / update > _SHARP:
            gaps.append("Whether the text model holds the adapter: its update is too faint beside the errors.")
        elif share > 0.5 and has_lora:
            deviations.append("They already hold the adapter, which the LoRA GGUF adds again. Leave out --text-lora.")
        elif share > 0.5:
            deviations.append(
                f"They hold {max(1 - share, 0):.0%} of the adapter's update. Name its --text-lora, or a text model "
                "with it merged in; `vlmconv export` writes either."
            )
    if left := sorted(text.tensors.keys() - sums.keys(), key=natural_key):
        gaps.append(
            f"{counted(len(left), 'tensor')} of the text model, of other names, shapes or types: {some(left, 3)}."
        )
    if has_lora:
        gaps.append("The LoRA GGUF's own values, which only the answers test.")
    fault = Diagnosis("unknown", deviations[0]) if deviations else None
    verdict = decide(Measurements(Parity("agrees"), fault=fault))
    return TextWeights(text.path, verdict.status, verdict.passed, len(sums), tuple(deviations)), gaps


def _limit(type_: TensorType) -> float:
    """The relative error of a block with one outlier, the worst that rounding does. Floats may have been BF16."""
    return 4e-3 if type_.block == 1 else min(2 ** (2.5 - 8 * type_.block_bytes / type_.block), 0.9)


def _measure(text: TextModel, expected: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> dict[str, _Sums]:
    sums = {}
    for name, stored in text.tensors.items():
        wanted = expected.get(name)
        # Token tables may have more rows on one side.
        if wanted is None or wanted.shape[-1:] != stored.shape[-1:] or not stored.size:
            continue
        second = other.get(name)
        if second is None or second.shape != wanted.shape or _leaves(second) == _leaves(wanted):
            second = None
        size = min(stored.size, wanted.size)
        try:
            totals = np.sum(list(_pieces(stored, wanted, second, size)), axis=0)
        except (VlmconvError, NotImplementedError):  # A type that nothing here decodes.
            continue
        sums[name] = _Sums(*map(float, totals), size)  # type: ignore[call-arg, arg-type]
    return sums


def _pieces(stored: Tensor, expected: Tensor, other: Tensor | None, size: int) -> Iterator[list[float]]:
    width = stored.shape[-1]
    step = max(_PIECE // width, 1) * width if expected.streams and (other is None or other.streams) else size
    for start in range(0, size, step):
        stop = min(start + step, size)
        wanted = expected.floats(start, stop)
        with np.errstate(all="ignore"):
            error = stored.floats(start, stop) - wanted
            update = wanted[:0] if other is None else other.floats(start, stop) - wanted
            pairs = (wanted, wanted), (error, error), (update, update), (error[: len(update)], update)
            yield [float(np.dot(first, second)) for first, second in pairs]


def _leaves(tensor: Tensor) -> set[int]:
    return {id(leaf) for leaf, *_ in tensor.leaves()}
