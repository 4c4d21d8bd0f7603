"""The steps of a calibration, for each encoder of a file."""

import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

from vlmconv.calibration.bench import Bench
from vlmconv.calibration.effects import RoundedMatrix, groups_of, measure_effects, try_types
from vlmconv.calibration.excerpts import excerpts, media_files, no_media
from vlmconv.calibration.rewriting import apply_rewrites, rewritten
from vlmconv.calibration.survey import MatrixInputs, Survey, summarize
from vlmconv.calibration.timeline import Timeline
from vlmconv.errors import OutputError
from vlmconv.extras import require_extra
from vlmconv.findings import ProgressCallback
from vlmconv.mmproj.contents import Draft
from vlmconv.mmproj.graphs import graphs_of, roles
from vlmconv.mmproj.types import Role, TensorType
from vlmconv.quant.calibration import Calibration, fingerprints
from vlmconv.quant.conditioning import Rewrites
from vlmconv.quant.feedback import Inputs
from vlmconv.quant.shrinking import unshrunk
from vlmconv.writing.pieces import worker_count
from vlmconv.writing.temporary import temporary_folder

#: Inputs on which effects are measured, more if they are small. The rounding was not fitted to them.
_LEAST_PROBES, _PROBES = 2, 4
#: For the time left: what a pass of the survey costs beside a plain one, and how many tokens take as long as rounding.
_TAPPED_PASS, _ROUNDING_TOKENS = 1.2, 10_000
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
            with temporary_folder(Path(tempfile.gettempdir())) as scratch:
                part = _measure(Bench(scratch, threads), Timeline(progress), unshrunk(draft), modality, files)
            rewrites, inputs, errors = rewrites | part.rewrites, {**inputs, **part.inputs}, {**errors, **part.errors}
    except OSError as error:
        raise OutputError(
            f"calibration cannot use {tempfile.gettempdir()}: {error.strerror or error}. Free space, or set TMPDIR"
        ) from error
    return Calibration(tuple(fingerprints(draft, inputs)), rewrites, inputs, errors)


def _measure(bench: Bench, timeline: Timeline, draft: Draft, modality: str, files: Sequence[Path]) -> Calibration:
    matrices = [name for name, role in roles(draft.metadata, draft.tensors).items() if role is Role.MATRIX]
    survey = Survey(bench.folder, {name: draft.tensors[name].shape[-1] for name in matrices})
    surveying, weighing = f"{modality} activations", f"{modality} effects"
    timeline.report(surveying, 0, survey.passes)
    bench.write(draft)
    with bench.open() as runtime:
        series = excerpts(files, modality, runtime)
        while survey.done < survey.passes:
            survey.add(runtime, next(series))
            timeline.work = {
                surveying: survey.passes * _TAPPED_PASS,
                "rewrites": _probe_count(survey) + 2,
                "rounding": _ROUNDING_TOKENS / survey.tokens,
                weighing: _probe_count(survey) * len(groups_of(list(survey.readings))),
            }
            timeline.report(surveying, survey.done, max(survey.passes, survey.done))
        probes = list(islice(series, _probe_count(survey)))
    timeline.report("rewrites", 0, 1)
    rewrites, first = apply_rewrites(bench, draft, survey.readings, probes[0])
    exact = [first, *bench.run(probes[1:])]
    inputs, trials = _try_all(bench, timeline, survey.readings, rewrites)
    errors = measure_effects(bench, trials, probes, exact, partial(timeline.report, weighing, unit="group"))
    return Calibration((), rewrites, inputs, errors)


def _probe_count(survey: Survey) -> int:
    return min(max(survey.passes // 12, _LEAST_PROBES), _PROBES)


def _try_all(
    bench: Bench, timeline: Timeline, readings: Mapping[str, MatrixInputs], rewrites: Rewrites
) -> tuple[dict[str, Inputs], dict[str, RoundedMatrix]]:
    tensors = bench.tensors()
    inputs: dict[str, Inputs] = {}
    trials: dict[str, RoundedMatrix] = {}

    def try_readers(reading: MatrixInputs) -> None:
        names = [name for name in readings if readings[name] is reading]
        sample, rms = (rewritten(rows, names[0], rewrites, tensors) for rows in (reading.sample(), reading.rms()))
        summary = summarize(sample, rms)
        inputs.update(dict.fromkeys(names, summary))
        trials.update(try_types({name: tensors[name] for name in names}, summary, sample))

    pool = ThreadPoolExecutor(min(worker_count(bench.threads), _MOST_WORKERS))
    try:
        for _ in pool.map(try_readers, dict.fromkeys(readings.values())):
            timeline.report("rounding", len(trials), len(readings), "tensor")
    finally:
        pool.shutdown(cancel_futures=True)
    return {name: inputs[name] for name in readings}, {name: trials[name] for name in readings}
