"""What all references are made of. A family's own lies in its package."""

from vlmconv.conversion.choosing import converters_of
from vlmconv.registry import classes_of
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.verification.references.base import Reference


def find_references(checkpoint: Checkpoint) -> dict[str, Reference]:
    """The checkpoint's references by encoder. No weight is read until one of them runs."""
    references: dict[str, Reference] = {}
    for converter in converters_of(checkpoint):
        fitting = [
            cls
            for cls in classes_of(converter.declaration, "reference")
            if cls.modality == converter.encoder and cls.accepts(checkpoint)
        ]
        if fitting:
            references[converter.encoder] = fitting[-1](checkpoint, converter.declaration)
    return references
