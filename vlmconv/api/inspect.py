"""`inspect`: describe any mmproj, and check it against what the runtime needs."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlmconv.api.options import Location
from vlmconv.findings import Findings
from vlmconv.mmproj.audit import AuditedEncoder, audit
from vlmconv.mmproj.pairing import check_pair
from vlmconv.mmproj.reader import read_gguf, read_mmproj


@dataclass(frozen=True)
class EncoderInfo:
    modality: str
    family: str
    projector: str
    #: llama.cpp has a graph for the projector type. Whether this file suits it, `faults` tells.
    runs_in_llama_cpp: bool
    #: The width of an embedding row, deepstack features included; None if the file does not tell.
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
    #: Nothing in `faults`.
    ok: bool
    encoders: tuple[EncoderInfo, ...]
    bytes_by_type: Mapping[str, int]
    workarounds: tuple[str, ...]
    metadata: Mapping[str, Any]
    tensors: tuple[TensorInfo, ...]
    faults: tuple[str, ...]
    warnings: tuple[str, ...]


def inspect(file: Location, *, text_model: Location | None = None) -> InspectResult:
    """Describe and check a file from its header; with `text_model`, also check that the two belong together."""
    mmproj = read_mmproj(file, whole=False)
    findings = Findings()
    encoders = audit(mmproj, findings)
    if text_model is not None:
        check_pair(encoders, read_gguf(text_model), findings)
    metadata = {key: value.plain() for key, value in mmproj.metadata.items()}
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
    )


def _describe(encoder: AuditedEncoder, metadata: Mapping[str, Any]) -> EncoderInfo:
    graph = encoder.graph
    prefix = f"clip.{graph.modality}."
    settings = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    runs = graph.in_llama_cpp and encoder.is_known
    return EncoderInfo(
        graph.modality, graph.family, graph.projector, runs, encoder.row_width, encoder.markers, settings
    )
