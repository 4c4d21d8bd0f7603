"""Checks a finished file, whoever made it, against what the runtime needs."""

from collections.abc import Mapping
from dataclasses import dataclass

from vlmconv.errors import FormatError
from vlmconv.findings import Findings
from vlmconv.mmproj import upstream
from vlmconv.mmproj.conformance import check_graph, swapped_blocks
from vlmconv.mmproj.graphs import Graph, Slot, graphs_of
from vlmconv.mmproj.reader import MAX_NAME_BYTES, GgufFile, GgufTensor, aligned
from vlmconv.mmproj.rewrites import as_loaded
from vlmconv.mmproj.types import BF16, F32, Role
from vlmconv.text import printable, quoted, some


@dataclass(frozen=True)
class AuditedEncoder:
    graph: Graph
    row_width: int | None
    markers: tuple[str, ...]


def audit(file: GgufFile, findings: Findings) -> list[AuditedEncoder]:
    """Record faults as problems, and risks as warnings."""
    _check_storage(file, findings)
    try:
        graphs = graphs_of(file.metadata, as_loaded(file.metadata, file.tensors))
    except FormatError as error:
        findings.problem(str(error))
        return []
    if not graphs:
        findings.problem("neither clip.has_vision_encoder nor clip.has_audio_encoder is true")
    slots: dict[str, Slot] = {}
    encoders = [_audit_encoder(graph, slots, findings) for graph in graphs]
    unread = [name for name in file.tensors if name not in slots]
    if unread and not findings.problems and all(graph.complete for graph in graphs):
        findings.warn(f"the runtime does not read {some(unread)}")
    if len({encoder.row_width for encoder in encoders} - {None}) > 1:
        findings.problem("the vision and audio encoders give rows of different widths")
    return encoders


def _check_storage(file: GgufFile, findings: Findings) -> None:
    if file.truncation:
        findings.problem(file.truncation)
    alignment = file.metadata["general.alignment"].value if "general.alignment" in file.metadata else 32
    expected = None
    for name, tensor in file.tensors.items():
        if expected not in (None, tensor.offset):
            findings.problem(f"the data of {printable(name)} does not follow that of the tensor before it")
        expected = tensor.offset + aligned(tensor.nbytes, alignment)
        if len(name.encode(errors="replace")) > MAX_NAME_BYTES:
            findings.problem(f"the name {quoted(name)} is longer than {MAX_NAME_BYTES} bytes")


def _audit_encoder(graph: Graph, slots: dict[str, Slot], findings: Findings) -> AuditedEncoder:
    if not graph.complete:
        if graph.projector in upstream.PROJECTOR_TYPES:
            findings.warn(f"only the common keys of projector type {quoted(graph.projector)} were checked")
        else:
            findings.problem(f"llama.cpp does not know the {graph.modality} projector type {quoted(graph.projector)}")
    conformance = check_graph(graph)
    for fault in conformance.faults:
        findings.problem(fault)
    slots.update(conformance.slots)
    _check_types(graph, conformance.slots, findings)
    try:
        if swapped_blocks(graph):
            findings.problem(
                "the FFN is as wide as the tower, so the loader swaps ffn_up and ffn_down; convert it again"
            )
        width = conformance.output_width
        return AuditedEncoder(graph, graph.row_width(width) if width else None, graph.markers)
    except FormatError as error:
        findings.problem(str(error))
        return AuditedEncoder(graph, None, ())


def _check_types(graph: Graph, slots: Mapping[str, Slot], findings: Findings) -> None:
    if not graph.in_llama_cpp:
        return
    for name, tensor in graph.tensors.items():
        assert isinstance(tensor, GgufTensor)
        role = slots[name].role if name in slots else Role.MATRIX
        stored = f"{printable(tensor.origin)} ({role.value}) is {tensor.type}"
        if role is Role.CONVOLUTION_1D and tensor.type == F32:
            findings.warn(f"{stored}, on which older llama.cpp builds abort")
        elif role.allows(tensor.type):
            continue
        elif role in (Role.PRECISE, Role.LOOKUP) or (role is not Role.ELEMENTWISE and tensor.type == BF16):
            findings.warn(f"{stored}, which not every back end runs rightly; f16 and f32 are safe")
        else:
            findings.problem(f"{stored}, on which the runtime aborts")
