"""`models`: the families that can be converted."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from vlmconv.conversion.registry import Registration, registrations
from vlmconv.mmproj.graphs import graph_class


@dataclass(frozen=True)
class Family:
    """One encoder of a family of models."""

    name: str
    encoder: str
    architectures: tuple[str, ...]
    model_types: tuple[str, ...]
    projector: str
    runs_in_llama_cpp: bool
    #: Written only with `--only`.
    on_request: bool
    layouts: str
    #: What the family's files are compared with.
    reference: str
    differences: tuple[str, ...]
    examples: tuple[str, ...]


def models() -> tuple[Family, ...]:
    """All families by name, those of plugins included."""
    groups = defaultdict(list)
    for entry in registrations():
        groups[entry.converter.family, entry.converter.encoder].append(entry)
    families = map(_describe, groups.values())
    return tuple(sorted(families, key=lambda family: (family.name.lower(), family.encoder != "vision")))


def _describe(entries: list[Registration]) -> Family:
    """One family from the converters of its layouts."""
    converters = [entry.converter for entry in entries]
    first = converters[0]
    return Family(
        name=first.family,
        encoder=first.encoder,
        architectures=_union(entry.architectures for entry in entries),
        model_types=_union(entry.model_types for entry in entries),
        projector=first.projector,
        runs_in_llama_cpp=graph_class(first.projector, first.modality()).in_llama_cpp,
        on_request=first.on_request,
        layouts=", ".join(_union(cls.layouts.split(", ") for cls in converters)),
        reference=first.reference,
        differences=_union(cls.differences for cls in converters),
        examples=_union(entry.examples for entry in entries),
    )


def _union(groups: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(item for group in groups for item in group))
