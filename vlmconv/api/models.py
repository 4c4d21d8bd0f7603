"""`models`: the families that can be converted."""

from dataclasses import dataclass

from vlmconv.conversion.registry import registrations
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
    families = [
        Family(
            name=cls.family,
            encoder=cls.encoder,
            architectures=entry.architectures,
            model_types=entry.model_types,
            projector=cls.projector,
            runs_in_llama_cpp=graph_class(cls.projector, cls.modality()).in_llama_cpp,
            on_request=cls.on_request,
            layouts=cls.layouts,
            reference=cls.reference,
            differences=cls.differences,
            examples=entry.examples,
        )
        for entry in registrations()
        for cls in [entry.converter]
    ]
    return tuple(sorted(families, key=lambda family: (family.name.lower(), family.encoder != "vision")))
