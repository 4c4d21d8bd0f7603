"""The steps of a calibration, for each encoder of a file."""

import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from vlmconv.calibration.bench import Bench
from vlmconv.calibration.effects import RoundedMatrix, measure_effects, try_types
from vlmconv.calibration.excerpts import excerpts, media_files, no_media
from vlmconv.calibration.rewriting import choose_rewrites, rewritten
from vlmconv.calibration.survey import MatrixInputs, summarize, survey
from vlmconv.errors import OutputError
from vlmconv.extras import require_extra
from vlmconv.findings import ProgressCallback
from vlmconv.mmproj.contents import Draft
from vlmconv.mmproj.graphs import graphs_of, roles
from vlmconv.mmproj.types import Role, TensorType
from vlmconv.quant.calibration import Calibration, Rewrites, fingerprint
from vlmconv.quant.feedback import Inputs
from vlmconv.writing.pieces import worker_count

#: Inputs on which effects are measured. They are not among those that the rounding was fitted to.
_PROBES = 4
#: Each worker holds a sample of activations.
_MOST_WORKERS = 4


def calibrate(
    draft: Draft, folder: Path, *, threads: int | None = None, progress: ProgressCallback | None = None
) -> Calibration:
    """Measure each encoder for which `folder` holds inputs."""
    graphs = graphs_of(draft.metadata, draft.tensors)
    media = {graph.modality: files for graph in graphs if (files := media_files(folder, graph.modality))}
    if not media:
        raise no_media(folder, [graph.modality for graph in graphs])
    require_extra("verify", "calibrating", "llama_cpp", *("PIL" if kind == "vision" else "av" for kind in media))
    rewrites = Rewrites()
    inputs: dict[str, Inputs] = {}
    errors: dict[str, Mapping[TensorType, float]] = {}
    try:
        for modality, files in media.items():
            with tempfile.TemporaryDirectory(prefix="vlmconv-") as scratch:
                part = _measure(Bench(Path(scratch), threads, progress), draft, modality, files)
            rewrites, inputs, errors = rewrites | part.rewrites, {**inputs, **part.inputs}, {**errors, **part.errors}
    except OSError as error:
        raise OutputError(
            f"calibration cannot use {tempfile.gettempdir()}: {error.strerror or error}. Free space, or set TMPDIR"
        ) from error
    return Calibration(fingerprint(draft.tensors, inputs), rewrites, inputs, errors)


def _measure(bench: Bench, draft: Draft, modality: str, files: Sequence[Path]) -> Calibration:
    matrices = [name for name, role in roles(draft.metadata, draft.tensors).items() if role is Role.MATRIX]
    bench.write(draft)
    with bench.open() as runtime:
        series = excerpts(files, modality, runtime)
        readings = survey(bench, runtime, series, {name: draft.tensors[name].shape[-1] for name in matrices}, modality)
        probes = list(islice(series, _PROBES))
    rewrites = choose_rewrites(bench, draft, readings, probes[0])
    bench.write(Draft(draft.metadata, rewrites.apply(draft.tensors)))
    inputs, trials = _try_all(bench, readings, rewrites)
    return Calibration("", rewrites, inputs, measure_effects(bench, trials, probes, modality))


def _try_all(
    bench: Bench, readings: Mapping[str, MatrixInputs], rewrites: Rewrites
) -> tuple[dict[str, Inputs], dict[str, RoundedMatrix]]:
    tensors = bench.tensors()
    inputs: dict[str, Inputs] = {}
    trials: dict[str, RoundedMatrix] = {}

    def try_readers(reading: MatrixInputs) -> None:
        names = [name for name in readings if readings[name] is reading]
        sample, rms = (rewritten(rows, names[0], rewrites, tensors) for rows in (reading.sample(), reading.rms()))
        summary = summarize(sample, rms)
        for name in names:
            inputs[name], trials[name] = summary, try_types(tensors[name], summary, sample)

    pool = ThreadPoolExecutor(min(worker_count(bench.threads), _MOST_WORKERS))
    try:
        for _ in pool.map(try_readers, dict.fromkeys(readings.values())):
            bench.report("rounding", len(trials), len(readings), "tensor")
    finally:
        pool.shutdown(cancel_futures=True)
    return {name: inputs[name] for name in readings}, {name: trials[name] for name in readings}
