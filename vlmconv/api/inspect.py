"""`inspect`: describe any mmproj, and check it against what the runtime needs."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vlmconv.core.errors import FormatError, UsageError
from vlmconv.core.findings import Findings
from vlmconv.exporting.layout import read_folder
from vlmconv.exporting.text_model import read_text_model
from vlmconv.mmproj.reader import GgufFile, read_gguf, read_mmproj
from vlmconv.pipeline.options import Location, locations
from vlmconv.projectors.audit import AuditedEncoder, audit
from vlmconv.projectors.pairing import check_pair
from vlmconv.projectors.requirements import requirements
from vlmconv.projectors.values import check_values


@dataclass(frozen=True)
class EncoderInfo:
    modality: str
    family: str
    projector: str
    #: llama.cpp has a graph for the projector type. `faults` lists this file's errors.
    runs_in_llama_cpp: bool
    #: The width of an embedding, deepstack features included; None if the file does not tell.
    row_width: int | None
    markers: tuple[str, ...]
    #: Sizes and preprocessing: the keys under `clip.<modality>.`, without that prefix.
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    type: str
    nbytes: int


@dataclass(frozen=True)
class InspectResult:
    file: Path
    size: int
    #: Nothing in `faults`, nor in those of `others`.
    ok: bool
    encoders: tuple[EncoderInfo, ...]
    bytes_by_type: Mapping[str, int]
    workarounds: tuple[str, ...]
    metadata: Mapping[str, Any]
    tensors: tuple[TensorInfo, ...]
    faults: tuple[str, ...]
    warnings: tuple[str, ...]
    #: What its workarounds need from the build of llama.cpp.
    requirements: tuple[str, ...] = ()
    others: tuple["InspectResult", ...] = ()


def inspect(file: Location | Sequence[Location], *, text_model: Location | None = None) -> InspectResult:
    """Describe an mmproj and check its header and values; with `text_model`, also that the two belong together.

    Of several files, or of an exported folder, the result is the first one's, and holds the rest in `others`.
    """
    listed: list[tuple[Location, Location | None]] = []
    for location in locations(file):
        if os.path.isdir(os.path.expanduser(location)):
            folder = read_folder(location)
            listed += [(path, text_model or folder.text_model) for path in folder.mmprojs]
            parts = (part.path for path in folder.text_models for part in read_text_model(path).files)
            listed += [(path, None) for path in (*parts, *filter(None, [folder.text_lora]))]
        else:
            listed.append((location, text_model))
    if not listed:
        raise UsageError("name a file to inspect")
    if len(listed) == 1:
        return _inspect(read_mmproj(listed[0][0], whole=False), listed[0][1])
    first, *others = (_one_of_several(*each) for each in listed)
    return replace(first, ok=first.ok and all(other.ok for other in others), others=tuple(others))


def _one_of_several(path: Location, text_model: Location | None) -> InspectResult:
    """It may be any GGUF, and a file that cannot be read does not stop the others."""
    try:
        return _inspect(read_gguf(path), text_model)
    except FormatError as error:
        return InspectResult(Path(path), 0, False, (), {}, (), {}, (), (str(error),), ())


def _inspect(mmproj: GgufFile, text_model: Location | None) -> InspectResult:
    findings = Findings()
    encoders = audit(mmproj, findings) if mmproj.is_mmproj else []
    if mmproj.truncation:
        findings.problem(mmproj.truncation)
    else:
        check_values(mmproj, findings)
    if text_model is not None and mmproj.is_mmproj:
        check_pair(encoders, read_gguf(text_model), findings)
    metadata = {key: value.plain() for key, value in mmproj.metadata.items() if not key.startswith("tokenizer.ggml.")}
    tensors = [
        TensorInfo(name, tensor.shape, tensor.type.name, tensor.nbytes) for name, tensor in mmproj.tensors.items()
    ]
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[tensor.type] += tensor.nbytes
    workarounds = metadata.get("vlmconv.workarounds")
    return InspectResult(
        file=mmproj.path,
        size=mmproj.size,
        ok=not findings.problems,
        encoders=tuple(_describe(encoder, metadata) for encoder in encoders),
        bytes_by_type=dict(sizes.most_common()),
        workarounds=tuple(map(str, workarounds)) if isinstance(workarounds, list) else (),
        metadata=metadata,
        tensors=tuple(tensors),
        faults=tuple(findings.problems),
        warnings=tuple(findings.warnings),
        requirements=tuple(requirements(mmproj.metadata)),
    )


def _describe(encoder: AuditedEncoder, metadata: Mapping[str, Any]) -> EncoderInfo:
    graph = encoder.graph
    prefix = f"clip.{graph.modality}."
    settings = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    runs = graph.in_llama_cpp and encoder.is_known
    return EncoderInfo(
        graph.modality, graph.family, graph.projector, runs, encoder.row_width, encoder.markers, settings
    )
