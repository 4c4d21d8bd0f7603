"""Compares a text model's weights with vlmconv's own fresh conversion. A coarse type can hide a fault in answers."""

from collections.abc import Mapping
from contextlib import suppress

from vlmconv.core.errors import VlmconvError
from vlmconv.core.tensor import Tensor, same_shape
from vlmconv.core.text import counted, natural_key, printable, some
from vlmconv.exporting.text_model import TextModel
from vlmconv.mmproj.types import TensorType
from vlmconv.sources import Checkpoint
from vlmconv.text_models import architecture_of, text_tensors
from vlmconv.verification.file_diff.updates import Sums, share_of_other, sums_of
from vlmconv.verification.results import Diagnosis, TextWeights
from vlmconv.verification.verdict import Measurements, Parity, decide


def compare_weights(text: TextModel, has_lora: bool, checkpoint: Checkpoint) -> tuple[TextWeights | None, list[str]]:
    """The check, and what it left out. Beside a LoRA GGUF, the text model is to hold the base's weights."""
    if architecture_of(checkpoint) != text.architecture:
        return None, [f"The text weights: vlmconv does not write this model as {printable(text.architecture)} itself."]
    if has_lora and not checkpoint.adapters:
        return None, ["The text weights: the source has no adapter, so the base of the LoRA GGUF is not known."]
    try:
        tuned = text_tensors(checkpoint)
        base = text_tensors(checkpoint.unmerged) if checkpoint.adapters else tuned
    except VlmconvError as error:
        return None, [f"The text weights: {' '.join(str(error).split())[:300]}."]
    expected, other = (base, tuned) if has_lora else (tuned, base)
    sums = _measure(text, expected, other)
    errors = {name: each.relative_error for name, each in sums.items()}
    off = [name for name in sorted(errors, key=natural_key) if not errors[name] <= _limit(text.tensors[name].type)]
    deviations, gaps = [], []
    if off:
        listed = some((f"{name} by {errors[name]:.2g}" for name in off), 3)
        deviations.append(f"{len(off)} of {len(sums)} tensors differ by more than their types round: {listed}.")
    if (share := share_of_other(sums.values())) is None:
        gaps.append("Whether the text model holds the adapter: its update is too faint beside the errors.")
    elif share > 0.5 and has_lora:
        deviations.append("They already hold the adapter, which the LoRA GGUF adds again. Leave out --text-lora.")
    elif share > 0.5:
        deviations.append(
            f"They hold {max(1 - share, 0):.0%} of the adapter's update. Name its --text-lora, or a text model with "
            "it merged in; `vlmconv export` writes either."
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


def _measure(text: TextModel, expected: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> dict[str, Sums]:
    sums = {}
    for name, stored in text.tensors.items():
        if (wanted := expected.get(name)) is None or not stored.size:
            continue
        is_table = name in ("token_embd.weight", "output.weight")  # Either side may have more rows.
        if same_shape(wanted, stored) or (is_table and wanted.shape[1:] == stored.shape[1:]):
            with suppress(VlmconvError, NotImplementedError):  # A type that nothing here decodes.
                sums[name] = sums_of(stored, wanted, other.get(name))
    return sums
