"""Finds the description of each encoder in a file."""

import re
from collections.abc import Iterable, Mapping

from vlmconv.core.discovery import import_all
from vlmconv.core.registry import classes_of, known_models
from vlmconv.core.tensor import Tensor
from vlmconv.mmproj.metadata import Metadata
from vlmconv.mmproj.types import Role
from vlmconv.projectors.graphs.base import GRAPHS, Graph, Slot
from vlmconv.projectors.graphs.header import EncoderHeader

MODALITIES = ("vision", "audio")


class Undescribed(Graph):
    """A projector type without a module here. Only the matrices of ordinary blocks have a known role."""

    complete = False
    pads_ffn = False

    def slots(self) -> Iterable[Slot]:
        matrix = re.compile(rf"{self.prefix}\.blk\.\d+\.(attn_(q|k|v|qkv|out)|ffn_(up|gate|down))\.weight")
        return [Slot(name, (None, None), Role.MATRIX) for name in self.tensors if matrix.fullmatch(name)]


def graph_class(projector: str, modality: str) -> type[Graph]:
    """A converter has usually imported its graph, or the module is named for the type; else all are looked at."""
    for prefix in (re.sub(r"\W", "_", projector), ""):
        if (projector, modality) not in GRAPHS:
            import_all("vlmconv.projectors.graphs", prefix)
    for model in known_models(plugins=True) if (projector, modality) not in GRAPHS else ():
        classes_of(model, "graph")  # A plugin's lies in its package.
    return GRAPHS.get((projector, modality), Undescribed)


def graphs_of(metadata: Metadata, tensors: Mapping[str, Tensor]) -> list[Graph]:
    """One graph per encoder that the file declares, vision first."""
    graphs = []
    for modality in MODALITIES:
        header = EncoderHeader(metadata, tensors, modality, "")
        if header.flag(f"clip.has_{modality}_encoder"):
            projector = header.text("clip.projector_type", "") or header.text("projector_type", "")
            graphs.append(graph_class(projector, modality)(metadata, tensors, modality, projector))
    return graphs


def roles(metadata: Metadata, tensors: Mapping[str, Tensor]) -> dict[str, Role]:
    """The role of each tensor that a graph is known to read."""
    graphs = graphs_of(metadata, tensors)
    return {slot.name: slot.role for graph in graphs for slot in graph.slots() if slot.name in tensors}
