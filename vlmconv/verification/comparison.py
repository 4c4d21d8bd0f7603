"""Runs one input through a file and through the original model, and judges the gap."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vlmconv.declaration import Difference
from vlmconv.errors import RunError, VlmconvError
from vlmconv.mmproj.reader import GgufFile, GgufTensor
from vlmconv.running.encoding import Runner
from vlmconv.running.libmtmd import Mtmd
from vlmconv.running.media import Image, Media
from vlmconv.text import printable
from vlmconv.verification import diagnosis, metrics
from vlmconv.verification.probes import Probes
from vlmconv.verification.references.base import Pairing, Reference, Trial
from vlmconv.verification.resizing import width_first
from vlmconv.verification.results import Diagnosis, EncoderCheck, KnownDifference


@dataclass(frozen=True)
class Comparison:
    """A check, with what the report draws."""

    check: EncoderCheck
    reference: Reference
    trial: Trial
    #: The relative error of each of the model's rows; NaN where it was not compared.
    token_errors: metrics.Values


def compare(file: GgufFile, runner: Runner, reference: Reference, media: Media | None = None) -> Comparison:
    """Compare on `media`, or on the reference's default input."""
    reference = reference.for_file(_plain_metadata(file))
    comparison = _compare(file, runner, reference, media)
    check = comparison.check
    if media is None or check.diagnosis is None or check.diagnosis.where != "runtime":
        return comparison
    # A known difference could hide a fault of the file. The default input is free of those that can be avoided.
    control = _compare(file, runner, reference, None).check
    if control.diagnosis is None:
        verdict = f"{check.diagnosis.message} The file is not at fault: it passes on a generated {control.input}."
        found = replace(check.diagnosis, message=verdict)
    else:
        found = replace(control.diagnosis, message=f"On a generated {control.input}: {control.diagnosis.message}")
    return replace(comparison, check=replace(check, diagnosis=found))


def _compare(file: GgufFile, runner: Runner, reference: Reference, media: Media | None) -> Comparison:
    trial, probes = _run(file, runner, reference, media)
    pairing = reference.pair(trial) or _in_order(trial)
    ours, theirs = np.asarray(pairing.actual, int), np.asarray(pairing.expected, int)
    paired = _fits(ours, theirs, trial)
    stored_type, limit = metrics.coarsest_type(_encoder_tensors(file, reference.modality))
    token_errors = np.full(len(trial.expected), np.nan)
    error = lowest = mean = None
    if paired:
        actual, expected = trial.actual.rows[ours], trial.expected[theirs]
        token_errors[theirs] = metrics.token_errors(actual, expected)
        cosines = metrics.cosines(actual, expected)
        error, lowest, mean = metrics.relative_error(actual, expected), float(cosines.min()), float(cosines.mean())
    passed = error is not None and error < limit
    stages = diagnosis.stages(probes, trial)
    met = () if passed else tuple(reference.differences(trial))
    handled = pairing.why if isinstance(pairing.why, tuple) else (pairing.why,)
    found = None if passed else _excuse(met) or diagnosis.diagnose(probes, trial, stages, limit, paired)
    check = EncoderCheck(
        modality=reference.modality,
        input=str(trial.media),
        reference=reference.name,
        passed=passed,
        tokens=len(trial.actual.rows),
        reference_tokens=len(trial.expected),
        compared_tokens=len(ours) if paired else 0,
        relative_error=error,
        min_cosine=lowest,
        mean_cosine=mean,
        stored_type=stored_type,
        limit=limit,
        stages=stages,
        known_differences=tuple(dict.fromkeys(map(KnownDifference.of, filter(None, (*handled, *met))))),
        diagnosis=found,
    )
    return Comparison(check, reference, trial, token_errors)


def _run(file: GgufFile, runner: Runner, reference: Reference, media: Media | None) -> tuple[Trial, Probes]:
    metadata = _plain_metadata(file)
    with original_model_errors(reference):
        media = media or reference.default_input()
        with width_first() if isinstance(runner, Mtmd) else nullcontext():
            inputs = reference.preprocess(media)
        probes = Probes(reference, reference.added_blocks(metadata))
        with probes.watching_model():
            expected = reference.as_in_file(reference.embed(inputs), metadata)
    if not np.isfinite(expected).all():
        raise RunError(f"the original model in {reference.checkpoint.label} gives values that are not finite")
    if isinstance(runner, Mtmd) and isinstance(media, Image) and runner.count(media) > 50 * len(expected) + 5000:
        raise RunError(
            f"{file.path} turns a {media} into {runner.count(media)} tokens, where the model has {len(expected)}. "
            "Its sizes or limits are far too large to run; `vlmconv inspect` shows them"
        )
    return Trial(media, inputs, expected, runner.encode(media, probes.taps), metadata), probes


@contextmanager
def original_model_errors(reference: Reference) -> Iterator[None]:
    """transformers answers a bad config or input with any kind of exception."""
    try:
        yield
    except VlmconvError:
        raise
    except Exception as error:
        cause = printable(f"{type(error).__name__}: {' '.join(str(error).split())}"[:500])
        raise RunError(f"{reference.name} cannot run {reference.checkpoint.label}: {cause}") from error


def _plain_metadata(file: GgufFile) -> dict[str, Any]:
    return {key: value.plain() for key, value in file.metadata.items()}


def _in_order(trial: Trial) -> Pairing:
    return Pairing(range(len(trial.actual.rows)), range(len(trial.expected)))


def _fits(ours: np.ndarray, theirs: np.ndarray, trial: Trial) -> bool:
    """Whether there are pairs, and both sides have the rows that they name."""
    (count, width), (expected_count, expected_width) = trial.actual.rows.shape, trial.expected.shape
    if width != expected_width or not 0 < len(ours) == len(theirs):
        return False
    return bool(0 <= ours.min() <= ours.max() < count and 0 <= theirs.min() <= theirs.max() < expected_count)


def _encoder_tensors(file: GgufFile, modality: str) -> list[GgufTensor]:
    foreign = ("v.",) if modality == "audio" else ("a.", "mm.a.")
    return [tensor for name, tensor in file.tensors.items() if not name.startswith(foreign)]


def _excuse(met: tuple[Difference, ...]) -> Diagnosis | None:
    names = ", ".join(difference.name for difference in met)
    return Diagnosis("runtime", f"This input meets a known difference of the runtime: {names}.") if names else None
