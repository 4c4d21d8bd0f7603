"""`models`: the families that can be converted."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from vlmconv.conversion.converter import CONVERTER_ONLY, AnyConverter
from vlmconv.core.declaration import Model
from vlmconv.core.registry import built_in_models, classes_of, has_reference, known_models
from vlmconv.projectors.graphs import graph_class

ORIGINAL = "the original model"
UNCHECKED = "nothing: unchecked"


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
    #: What its files are compared with: "the original model", "llama.cpp's converter only" or "nothing: unchecked".
    reference: str
    differences: tuple[str, ...]
    examples: tuple[str, ...]


def models(matching: str = "") -> tuple[Family, ...]:
    """The families by name, those of plugins included; all, or those with `matching` in any of their names."""
    groups = defaultdict(list)
    for model in known_models(plugins=True):
        for converter in classes_of(model, "convert"):
            groups[model.name, converter.encoder].append((model, converter))
    families = [family for family in map(_describe, groups.values()) if _plain(matching) in _plain(_names(family))]
    return tuple(sorted(families, key=lambda family: (family.name.lower(), family.encoder != "vision")))


def _describe(entries: list[tuple[Model, type[AnyConverter]]]) -> Family:
    """One encoder from the converters of its layouts."""
    declared, converters = zip(*entries, strict=True)
    model, first = entries[0]
    return Family(
        name=model.name,
        encoder=first.encoder,
        architectures=_union(model.architectures for model in declared),
        model_types=_union(model.model_types for model in declared),
        projector=first.projector,
        runs_in_llama_cpp=graph_class(first.projector, first.modality()).in_llama_cpp,
        on_request=first.on_request,
        layouts=", ".join(_union(cls.layouts.split(", ") for cls in converters)),
        reference=_compared_with(model, first),
        differences=tuple(known.described for known in model.differences if known.encoder == first.encoder),
        examples=_union(model.examples for model in declared),
    )


def _compared_with(model: Model, converter: type[AnyConverter]) -> str:
    if model not in built_in_models() and not has_reference(model):
        return UNCHECKED
    return ORIGINAL if converter.has_reference else CONVERTER_ONLY


def _names(family: Family) -> str:
    return "|".join((family.name, family.encoder, family.projector, *family.architectures, *family.model_types))


def _plain(text: str) -> str:
    """People write Qwen2.5-VL, qwen2_5_vl and "qwen 2.5 vl"."""
    return re.sub(r"[\s._-]", "", text).lower()


def _union(groups: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(item for group in groups for item in group))
