"""Checks a file's limits by arithmetic, at sizes that would take minutes to run or that no default input has."""

from collections.abc import Iterator, Sequence
from itertools import product

from vlmconv.core.errors import VlmconvError
from vlmconv.projectors.graphs import Graph, Layout, graphs_of
from vlmconv.verification.file_diff.comparison import FileDiff
from vlmconv.verification.results import Diagnosis

_SIDES = (4, 14, 30, 57, 100, 170, 280, 450, 700, 1000, 1500, 2200, 3000, 4000, 6000, 9000, 16000)
_SECONDS = (0.1, 1, 7, 30, 45, 600)


def check_limits(diff: FileDiff) -> tuple[Diagnosis | None, str | None]:
    """A fault, or a warning: a limit that another converter leaves to the runtime is no fault, as most write none."""
    if not diff.fresh or not diff.keys:
        return None, None
    graphs = graphs_of(diff.fresh.metadata, diff.fresh.tensors)
    fresh = next(graph for graph in graphs if graph.modality == diff.graph.modality)
    if not (gap := _size_gap(diff.graph, fresh, list(diff.keys))):
        return None, None
    effect, keys = gap
    message = f"{effect}, because {' and '.join(diff.keys[key] for key in keys)}."
    if diff.is_ours or any(key in diff.stored.metadata for key in keys):
        return Diagnosis("preprocessing", f"{message} If the file was made with --set, give the same."), None
    return None, f"{message} `vlmconv convert` writes the model's limits."


def _size_gap(ours: Graph, fresh: Graph, keys: Sequence[str]) -> tuple[str, list[str]] | None:
    """An input of which the file makes other tokens than a fresh conversion, and which of the differing `keys` do that.

    It counts only where the fresh conversion is no farther from the model's processor.
    """
    # Some types size an image by the text model beside them, which is the same for both files.
    ours = _with_key_of(ours, fresh, f"vlmconv.{fresh.modality}.family")
    for name, size in _inputs(fresh):
        found, wanted = _layout(ours, size), _layout(fresh, size)
        if found is None or wanted is None or found == wanted:
            continue
        trained = (fresh.trained_audio(*size) if len(size) == 1 else fresh.trained_image(*size)) or wanted.tokens
        if abs(found.tokens - trained) < abs(wanted.tokens - trained):
            continue
        gap = f"{found.tokens} tokens instead of {wanted.tokens}" if found.tokens != wanted.tokens else "other views"
        causes = [key for key in keys if _layout(_with_key_of(fresh, ours, key), size) != wanted]
        return f"{name} gets {gap}", causes or list(keys)
    return None


def _inputs(graph: Graph) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The most ordinary first, since the first gap is the one that is reported."""
    if graph.modality == "audio":
        return ((f"Audio of {seconds} s", (round(seconds * graph.sample_rate),)) for seconds in _SECONDS)
    sizes = sorted(product(_SIDES, _SIDES), key=lambda size: sum(max(side / 1000, 1000 / side) for side in size))
    return (("An image of {}x{}".format(*size), size) for size in sizes)


def _layout(graph: Graph, size: Sequence[int]) -> Layout | None:
    try:
        return graph.audio(*size) if len(size) == 1 else graph.image(*size)
    except (VlmconvError, ArithmeticError):
        return None


def _with_key_of(graph: Graph, other: Graph, key: str) -> Graph:
    metadata = {name: value for name, value in graph.metadata.items() if name != key}
    metadata |= {key: other.metadata[key]} if key in other.metadata else {}
    return type(graph)(metadata, graph.tensors, graph.modality, graph.projector)
