"""The one dispatcher: which model a checkpoint is, and which converter takes each of its encoders."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from vlmconv.conversion.converter import AnyConverter, Job
from vlmconv.conversion.names import Names
from vlmconv.core.config import Config, Document, SettingsLog
from vlmconv.core.declaration import ENCODERS, Model
from vlmconv.core.errors import SourceError, UsageError
from vlmconv.core.findings import Findings
from vlmconv.core.registry import classes_of, known_models
from vlmconv.core.text import nearest, printable, quoted, some
from vlmconv.projectors import upstream
from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.sources.unknown_modules import IGNORED

#: In the keys of a config, and in the first parts of tensor names, these indicate an encoder.
_ENCODER_KEY = re.compile(r"vis(?!ib)|image|img_|audio|speech|sound|video|mm_|mel_bins|patch_size|conv_dim")
_ENCODER_TENSOR = re.compile(r"vis|image|audio|speech|sound|video|vpm|apm|^vit|projector|connector|resampler")
_MULTIMODAL_NAME = re.compile(r"VL|Vision|Audio|Speech|Omni|OCR|Llava|Moondream|Whisper|Wav2Vec|CLIP|Siglip")


def converters_for(config: Config) -> list[type[AnyConverter]]:
    """One converter for each encoder that the checkpoint has; none if no family takes it."""
    config.get(IGNORED)  # A setting of every family, which `sources` acts on.
    for models in _candidates(config):
        converters = [cls for model in models for cls in classes_of(model, "convert") if cls.accepts(config)]
        by_encoder = {cls.encoder: cls for cls in converters}  # So a plugin's wins over a built-in one.
        if by_encoder:
            return [by_encoder[encoder] for encoder in ENCODERS if encoder in by_encoder]
    return []


def converters_of(checkpoint: Checkpoint) -> list[type[AnyConverter]]:
    """The same, for a caller that has no use for a log of the settings."""
    return converters_for(Config(checkpoint.config(), SettingsLog(Findings())))


def name_tables(config: Document) -> list[Names]:
    """Those of the model's converters that do not depend on a job."""
    converters = converters_for(Config(config, SettingsLog(Findings())))
    return [cls.names for cls in converters if isinstance(getattr(cls, "names", None), Names)]


def encoder_roots(checkpoint: Checkpoint) -> dict[str, str]:
    """For each first name part that any converter of the model takes, "vision" or "audio"."""
    roots: dict[str, str] = {}
    for cls in converters_of(checkpoint):
        converter = cls(Job(checkpoint, SettingsLog(Findings())))
        with suppress(SourceError, ArithmeticError, LookupError, ValueError):  # Converting that encoder reports it.
            if checkpoint.base is None and (source := converter.tower_source(converter.config)) is not None:
                converter = cls(Job(checkpoint.with_tower(source), SettingsLog(Findings())))
            roots |= dict.fromkeys(converter.names_in_use.roots, converter.modality())
    return roots


def select(converters: list[type[AnyConverter]], only: str | None) -> list[type[AnyConverter]]:
    """The converters that `--only` asks for, or that make the default file."""
    chosen = [cls for cls in converters if (cls.encoder == only if only else not cls.on_request)]
    if not chosen:
        offered = " or ".join(f"--only {cls.encoder}" for cls in converters)
        raise UsageError(f"this {converters[0].family} checkpoint has no {only or 'default'} encoder; use {offered}")
    return chosen


def why_no_converter(config: Config, checkpoint: Checkpoint) -> str:
    file = config.document.file
    if not config.document.found:
        return f"{file} is missing, so the family is unknown; name the original model with --base"
    names, model_type = _architectures(config), config.get("model_type")
    if not names and not isinstance(model_type, str):
        return f"{file} has neither architectures nor model_type; supply one with --set model_type=NAME"
    name = names[0] if names else model_type
    if name in upstream.GENERATORS:
        return (
            f"{quoted(name)} makes speech or music, and vlmconv converts only encoders of images and audio. "
            "Use llama.cpp's convert_hf_to_gguf.py --mmproj"
        )
    related = next((models[0] for models in _candidates(config) if models), None)
    describes = any(_ENCODER_KEY.search(key) and config.get(key) for key in config.document.data)
    sections = {key: value for key, value in config.document.data.items() if key.endswith("_config") and value}
    if related and (odd := [key for key, value in sections.items() if not isinstance(value, Mapping)]):
        return f"{file}: {odd[0]} is {quoted(sections[odd[0]])}, but must be an object of settings"
    if not related and upstream.ARCHITECTURES & {*names, *_architectures(config.section("vision_config"))}:
        verdict = f"vlmconv has no family for {quoted(name)} yet, but llama.cpp's convert_hf_to_gguf.py --mmproj has"
    elif not describes and (related or not _MULTIMODAL_NAME.search(name)):
        if towers := _encoder_roots(checkpoint):
            return (
                f"{file} describes only the text model {quoted(name)}, but the weights also hold {some(towers)}. "
                "Restore the whole model's config, or name the original model with --base"
            )
        return (
            f"{quoted(name)} is a text-only model: {file} describes no vision or audio encoder, so it needs no mmproj"
        )
    elif related:
        return f"{file} names {quoted(name)}, but describes no encoder of a kind that the {related.name} family takes"
    elif "Whisper" in name:
        return f"{quoted(name)} has a decoder of its own, and no projector to a text model; whisper.cpp runs it"
    else:
        verdict = f"neither vlmconv nor llama.cpp's converter knows the architecture {quoted(name)}"
    known = (model.architectures if names else model.model_types for model in known_models(plugins=True))
    stems = {_stem(other).lower(): other for others in known for other in reversed(others)}
    similar = [stems[stem] for stem in nearest(_stem(printable(name)).lower(), stems, cutoff=0.8)]
    return (
        f"{verdict}.{f' Similar names that it knows: {some(similar)}.' if similar else ''} `vlmconv models` lists all"
    )


def _candidates(config: Config) -> Iterator[list[Model]]:
    """Groups of models that the config may mean, the likeliest first."""
    names, model_type = set(_architectures(config)), config.get("model_type")
    stems = set(map(_stem, names))
    tests: list[Callable[[Model], object]] = [
        lambda model: names.intersection(model.architectures),
        lambda model: model_type in model.model_types,
        lambda model: stems.intersection(map(_stem, model.architectures)),
        lambda model: set(_architectures(config.section("vision_config"))).intersection(model.architectures),
        lambda model: config.get("vlm_config.model_type") in model.model_types,  # Inside a retriever.
        lambda model: model.detects and model.detects(config.document.data),
    ]
    yield list(filter(tests[0], known_models(plugins=False)))
    for test in tests:
        yield list(filter(test, known_models(plugins=True)))


def _architectures(config: Config) -> list[str]:
    value = config.get("architectures")
    return [name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str)]


def _stem(name: str) -> str:
    """A class name without its task: fine-tuning tools save the bare model, or one with another head."""
    return re.sub(r"(For[A-Z]\w*|Model)$", "", name[:200])


def _encoder_roots(checkpoint: Checkpoint) -> list[str]:
    try:
        return sorted(filter(_ENCODER_TENSOR.search, {name.partition(".")[0] for name in checkpoint.tensors}))
    except SourceError:  # Without readable weights, the config decides.
        return []
