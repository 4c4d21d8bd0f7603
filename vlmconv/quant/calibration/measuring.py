"""The steps of a calibration, for each encoder of a file."""

import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

from vlmconv.core.errors import OutputError, UsageError
from vlmconv.core.extras import require_extra
from vlmconv.core.findings import ProgressCallback
from vlmconv.mmproj.contents import Draft
from vlmconv.mmproj.types import Role, TensorType
from vlmconv.projectors.graphs import graphs_of, roles
from vlmconv.quant.calibration.activations import ActivationStatistics, InputStatistics, summarize
from vlmconv.quant.calibration.rewriting import apply_rewrites, rewritten
from vlmconv.quant.calibration.samples import samples
from vlmconv.quant.calibration.scratch_model import ScratchModel
from vlmconv.quant.calibration.sensitivity import QuantizedMatrix, groups_of, measure_sensitivity, try_types
from vlmconv.quant.calibration.timeline import Timeline
from vlmconv.quant.calibration_file import Calibration, fingerprints
from vlmconv.quant.conditioning import Rewrites
from vlmconv.quant.gptq import Inputs
from vlmconv.quant.shrinking import unshrunk
from vlmconv.runtime.media import media_in
from vlmconv.writing.pieces import worker_count
from vlmconv.writing.temporary import temporary_folder

#: Held-out samples on which sensitivity is measured, more if they are small.
_LEAST_PROBES, _PROBES = 2, 4
#: For the time left: the cost of a pass that records activations, in plain ones, and that of GPTQ, in tokens.
_TAPPED_PASS, _ROUNDING_TOKENS = 1.2, 10_000
#: Each worker holds a sample of activations.
_MOST_WORKERS = 4


def calibrate(
    draft: Draft, folder: Path, *, threads: int | None = None, progress: ProgressCallback | None = None
) -> Calibration:
    """Measure each encoder for which `folder` holds inputs."""
    graphs = graphs_of(draft.metadata, draft.tensors)
    require_extra("verify", "calibrating", "llama_cpp", "PIL")
    media = {graph.modality: files for graph in graphs if (files := media_in(folder, graph.modality)[0])}
    if not media:
        wanted = " or ".join("images" if graph.modality == "vision" else "audio files" for graph in graphs)
        raise UsageError(f"{folder} holds nothing that this model takes; put a few typical {wanted} there")
    if "audio" in media:
        require_extra("verify", "calibrating", "av")
    rewrites = Rewrites()
    inputs: dict[str, Inputs] = {}
    errors: dict[str, Mapping[TensorType, float]] = {}
    try:
        for modality, files in media.items():
            with temporary_folder(Path(tempfile.gettempdir())) as scratch:
                part = _measure(ScratchModel(scratch, threads), Timeline(progress), unshrunk(draft), modality, files)
            rewrites, inputs, errors = rewrites | part.rewrites, {**inputs, **part.inputs}, {**errors, **part.errors}
    except OSError as error:
        raise OutputError(
            f"calibration cannot use {tempfile.gettempdir()}: {error.strerror or error}. Free space, or set TMPDIR"
        ) from error
    return Calibration(tuple(fingerprints(draft, inputs)), rewrites, inputs, errors)


def _measure(
    model: ScratchModel, timeline: Timeline, draft: Draft, modality: str, files: Sequence[Path]
) -> Calibration:
    matrices = [name for name, role in roles(draft.metadata, draft.tensors).items() if role is Role.MATRIX]
    activations = ActivationStatistics(model.folder, {name: draft.tensors[name].shape[-1] for name in matrices})
    collecting, probing = f"{modality} activations", f"{modality} sensitivity"
    timeline.report(collecting, 0, activations.passes)
    model.write(draft)
    with model.open() as runtime:
        series = samples(files, modality, runtime)
        while activations.done < activations.passes:
            activations.add(runtime, next(series))
            timeline.work = {
                collecting: activations.passes * _TAPPED_PASS,
                "rewrites": _probe_count(activations) + 2,
                "rounding": _ROUNDING_TOKENS / activations.tokens,
                probing: _probe_count(activations) * len(groups_of(list(activations.by_matrix))),
            }
            timeline.report(collecting, activations.done, max(activations.passes, activations.done))
        probes = list(islice(series, _probe_count(activations)))
    timeline.report("rewrites", 0, 1)
    rewrites, first = apply_rewrites(model, draft, activations.by_matrix, probes[0])
    exact = [first, *model.run(probes[1:])]
    inputs, quantized = _quantize_all(model, timeline, activations.by_matrix, rewrites)
    errors = measure_sensitivity(model, quantized, probes, exact, partial(timeline.report, probing, unit="group"))
    return Calibration((), rewrites, inputs, errors)


def _probe_count(activations: ActivationStatistics) -> int:
    return min(max(activations.passes // 12, _LEAST_PROBES), _PROBES)


def _quantize_all(
    model: ScratchModel, timeline: Timeline, by_matrix: Mapping[str, InputStatistics], rewrites: Rewrites
) -> tuple[dict[str, Inputs], dict[str, QuantizedMatrix]]:
    tensors = model.tensors()
    inputs: dict[str, Inputs] = {}
    quantized: dict[str, QuantizedMatrix] = {}

    def quantize_readers(statistics: InputStatistics) -> None:
        names = [name for name in by_matrix if by_matrix[name] is statistics]
        sample, rms = (rewritten(rows, names[0], rewrites, tensors) for rows in (statistics.sample(), statistics.rms()))
        summary = summarize(sample, rms)
        inputs.update(dict.fromkeys(names, summary))
        quantized.update(try_types({name: tensors[name] for name in names}, summary, sample))

    pool = ThreadPoolExecutor(min(worker_count(model.threads), _MOST_WORKERS))
    try:
        for _ in pool.map(quantize_readers, dict.fromkeys(by_matrix.values())):
            timeline.report("rounding", len(quantized), len(by_matrix), "tensor")
    finally:
        pool.shutdown(cancel_futures=True)
    return {name: inputs[name] for name in by_matrix}, {name: quantized[name] for name in by_matrix}
