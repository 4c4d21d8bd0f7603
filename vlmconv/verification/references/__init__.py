"""What all references are made of. A family's own lies in its package."""

from collections.abc import Callable, Hashable
from functools import cache

from vlmconv.conversion.choosing import converters_of
from vlmconv.core.registry import classes_of
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.verification.references.base import Reference
from vlmconv.verification.references.independent import Independent


def find_references(checkpoint: Checkpoint) -> dict[str, Reference]:
    """The checkpoint's references by encoder. No weight is read until one of them runs."""
    references: dict[str, Reference] = {}
    independent = independent_of(checkpoint, references)
    for converter in converters_of(checkpoint):
        fitting = [
            cls
            for cls in classes_of(converter.declaration, "reference")
            if cls.modality == converter.encoder and cls.accepts(checkpoint)
        ]
        if fitting:
            references[converter.encoder] = fitting[-1](independent, converter.declaration)
    return references


def independent_of(checkpoint: Checkpoint, references: dict[str, Reference]) -> Independent:
    """An adapter's names are matched by the parameters of these references, which may be added later."""

    @cache
    def finders() -> list[Callable[[str], str | None]]:
        return [reference.parameter_finder() for reference in references.values()]

    def identity(name: str) -> Hashable:
        return next(((index, found) for index, find in enumerate(finders()) if (found := find(name))), None)

    return Independent(checkpoint, identity)
