"""Checks a finished file, from any converter, against what the runtime needs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from vlmconv.core.errors import FormatError
from vlmconv.core.findings import Findings
from vlmconv.core.text import printable, quoted, shell_line, some
from vlmconv.mmproj.reader import MAX_NAME_BYTES, GgufFile, GgufTensor, aligned
from vlmconv.mmproj.types import BF16, F32, Role, TensorType
from vlmconv.projectors import upstream
from vlmconv.projectors.conformance import check_graph, swapped_blocks
from vlmconv.projectors.graphs import Graph, Slot, graphs_of
from vlmconv.projectors.graphs.header import full_key
from vlmconv.projectors.rewrites import as_loaded


@dataclass(frozen=True)
class AuditedEncoder:
    graph: Graph
    slots: Mapping[str, Slot]
    #: The width of the projector's output, and of a whole embedding, deepstack features included.
    output_width: int | None = None
    row_width: int | None = None
    markers: tuple[str, ...] = ()

    @property
    def is_known(self) -> bool:
        """llama.cpp or vlmconv has a graph for its projector type."""
        return self.graph.complete or self.graph.projector in upstream.PROJECTOR_TYPES

    def typed_tensors(self) -> Iterator[tuple[GgufTensor, Role]]:
        """The tensors that llama.cpp reads, with the roles that limit their types."""
        for name, tensor in self.graph.tensors.items():
            if self.graph.in_llama_cpp and name in self.slots and isinstance(tensor, GgufTensor):
                yield tensor, self.slots[name].role


def audit(file: GgufFile, findings: Findings) -> list[AuditedEncoder]:
    """Record errors in `findings.problems`, and risks as warnings."""
    _check_storage(file, findings)
    encoders = audit_contents(file, findings)
    for encoder in encoders:
        graph = encoder.graph
        if graph.projector and not encoder.is_known:
            findings.problem(f"llama.cpp does not know the {graph.modality} projector type {quoted(graph.projector)}")
        elif graph.projector and not graph.complete:
            findings.warn(f"only the common keys of projector type {quoted(graph.projector)} were checked")
        _check_types(encoder, file, findings)
    return encoders


def audit_contents(file: GgufFile, findings: Findings) -> list[AuditedEncoder]:
    """The checks of keys, names and shapes: all that stays as it is when a file is written again in other types."""
    try:
        tensors = as_loaded(file.metadata, file.tensors)
        graphs = graphs_of(file.metadata, tensors)
    except FormatError as error:
        findings.problem(str(error))
        return []
    if not graphs:
        findings.problem("neither clip.has_vision_encoder nor clip.has_audio_encoder is true")
    if not tensors:
        findings.problem("its tensors are missing: it holds none at all")
    encoders = [_audit_encoder(graph, findings) for graph in graphs]
    unread = [name for name in tensors if not any(name in encoder.slots for encoder in encoders)]
    if unread and not findings.problems and all(graph.complete for graph in graphs):
        findings.warn(f"the runtime does not read {some(unread)}")
    if len({encoder.row_width for encoder in encoders} - {None}) > 1:
        findings.problem("the vision and audio encoders give embeddings of different widths")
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


def _audit_encoder(graph: Graph, findings: Findings) -> AuditedEncoder:
    if not graph.projector:
        findings.problem(
            f"key clip.projector_type is missing or empty, as is clip.{graph.modality}.projector_type, so llama.cpp "
            "does not load the file; convert it again"
        )
    conformance = check_graph(graph)
    for fault in conformance.faults:
        if graph.tensors or not fault.startswith("tensor "):  # One line has said that there are none.
            findings.problem(fault)
    _check_fallbacks(graph, findings)
    try:
        if swapped_blocks(graph):
            findings.problem(
                "the FFN is as wide as the tower, so the loader swaps ffn_up and ffn_down; convert it again"
            )
        width = conformance.output_width
        return AuditedEncoder(graph, conformance.slots, width, graph.row_width(width) if width else None, graph.markers)
    except FormatError as error:
        findings.problem(str(error))
        return AuditedEncoder(graph, conformance.slots)


def _check_fallbacks(graph: Graph, findings: Findings) -> None:
    absent = {full_key(graph.modality, key): effect for key, effect in graph.fallbacks.items() if not graph.has(key)}
    for effect in absent.values():
        keys = " and ".join(key for key in absent if absent[key] == effect)
        findings.warn(f"the file lacks {keys}, so llama.cpp {effect}; convert it again")


def _check_types(encoder: AuditedEncoder, file: GgufFile, findings: Findings) -> None:
    for tensor, role in encoder.typed_tensors():
        stored = f"{printable(tensor.origin)} ({role.value}) is {tensor.type}"
        if aborts(role, tensor.type):
            repair = shell_line(["vlmconv", "quantize", file.path])
            findings.problem(f"{stored}, on which the runtime aborts. To repair it, run `{repair}`")
        elif role is Role.CONVOLUTION_1D and tensor.type == F32:
            findings.warn(f"{stored}, on which older llama.cpp builds abort")
        elif role is Role.PRECISE and not role.allows(tensor.type):
            findings.warn(f"{stored}, which makes the results less exact; convert it again")
        elif not role.allows(tensor.type):
            findings.warn(f"{stored}, which not every back end computes correctly; f16 and f32 are safe")


def aborts(role: Role, type_: TensorType) -> bool:
    """Whether the runtime aborts on such a tensor even on the CPU."""
    if role.allows(type_) or role in (Role.PRECISE, Role.LOOKUP):
        return False
    return role is Role.ELEMENTWISE or type_ != BF16
