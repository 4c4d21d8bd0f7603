"""The original models, as their own code computes them: one module per family, found without a list.

A reference is chosen from the checkpoint's config, and shares no name table or transform with the converter. Every
module here is imported to find it, so each names transformers' classes in strings or imports them inside methods.
"""

from collections.abc import Iterator
from functools import cache

from vlmconv.discovery import import_all
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.verification.references.base import Reference


def find_references(checkpoint: Checkpoint) -> dict[str, Reference]:
    """The checkpoint's references by modality. No weight is read until one of them runs."""
    config = checkpoint.config().data
    ranked = sorted((cls for cls in reversed(_classes()) if cls.claim(config)), key=lambda cls: cls.claim(config))
    return {cls.modality: cls(checkpoint) for cls in ranked}


@cache
def _classes() -> tuple[type[Reference], ...]:
    import_all("vlmconv.families", "reference")
    return tuple(dict.fromkeys(_descendants(Reference)))


def _descendants(cls: type[Reference]) -> Iterator[type[Reference]]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)
