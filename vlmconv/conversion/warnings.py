"""Warnings about a valid file: where llama.cpp will differ from the model, and what is unchecked."""

import re
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from vlmconv.conversion.converter import CONVERTER_ONLY, AnyConverter, Job
from vlmconv.conversion.hparams import Hparams, Vision
from vlmconv.core.declaration import Affects, Difference
from vlmconv.core.errors import UsageError
from vlmconv.core.registry import built_in_models, has_reference
from vlmconv.core.text import quoted, shell_line, some
from vlmconv.preprocessing.geometry import ORDINARY, is_reshaped
from vlmconv.projectors.conformance import unread_keys
from vlmconv.projectors.graphs import Graph
from vlmconv.projectors.graphs.dynamic import Dynamic

#: These two can meet any family, so no model declares them.
OTHER_FILTER = Difference(
    "resize filter",
    "llama.cpp resizes with a filter that the projector type fixes",
    only_if="the processor names another",
)
OTHER_SIZE = Difference(
    "processor size",
    "llama.cpp resizes straight to the tower's image_size",
    only_if="the processor resizes or crops to another size",
)

#: A plan does not know where its file will lie. `with_serve_command` fills that in.
_SERVE = "vlmconv serve MMPROJ --source SOURCE --upstream URL"
_STEPS = {"do_resize": "resizes an image", "do_rescale": "rescales its pixels", "do_normalize": "normalizes its pixels"}
_FILTERS = ("nearest", "Lanczos", "bilinear", "bicubic", "box", "Hamming")
_SIZE_KEYS = ("size", "size.shortest_edge", "size.height", "size.width", "crop_size.height", "crop_size.width")
_STATED_SIZE = ("size", "image_size")
_BLOCK_TENSOR = re.compile(r"[va]\.blk\.\d+\.(attn_(q|k|v|qkv|out|[qk]_norm)|ffn_(up|gate|down|norm)|l[ns][12])\.\w+")


def require_usual_processing(converter: AnyConverter) -> None:
    """Refuse a step of the image processor that is switched off, unless the family has read that switch."""
    processor, asked = converter.processor, converter.job.reading.asked
    for key, step in _STEPS.items() if converter.modality() == "vision" else ():
        if key not in asked and processor.document.data.get(key) not in (None, True):
            why = f"llama.cpp always {step}. If the training images had that done beforehand, add --set {key}=true"
            processor.refuse(key, why)
        asked.add(key)


def warn_of_runtime(converter: AnyConverter, hparams: Hparams, graph: Graph) -> None:
    for difference in converter.declaration.differences:
        usual = not difference.only_if and difference.affects is not Affects.RARE_INPUTS
        if usual and difference.encoder == converter.encoder:
            converter.warn_of(difference)
    for found, settings in _processor_differences(converter, hparams):
        converter.warn_of(difference := replace(found, preprocess=is_reshaped(graph)))
        converter.job.resizing[difference] = settings
    if converter.square_input and converter.processor.document.found and not converter.processor.has(*_STATED_SIZE):
        converter.findings.warn(
            f"{converter.processor.document.file} states no size; took the tower's image_size, as this family's "
            "published checkpoints do"
        )
    for warning in (*_token_ceiling(graph), *_unchecked(converter, graph)):
        converter.findings.warn(warning)
    if not converter.has_reference:
        converter.findings.note(_no_reference(converter.family, [converter.encoder]))
    if not graph.in_llama_cpp:
        converter.findings.warn("llama.cpp cannot load this file; `vlmconv encode` and vlmconv.load_encoder run it")


def warn_of_curable(job: Job) -> None:
    """One warning for all the differences that preprocessing cures."""
    if job.curable:
        explanations = dict.fromkeys(f"{difference.explanation}." for difference in job.curable)
        cures = dict.fromkeys(difference.cure for difference in job.curable if difference.cure)
        job.reading.findings.warn(" ".join((*explanations, *cures, f"To preprocess as the model does, run `{_SERVE}`")))


def with_serve_command(warnings: Iterable[str], *arguments: str | Path) -> list[str]:
    """The warnings of a plan, with these arguments in the `vlmconv serve` command."""
    return [warning.replace(_SERVE, shell_line(["vlmconv", "serve", *arguments])) for warning in warnings]


def require_references(converters: Iterable[type[AnyConverter]], encoders: Container[str], fix: str) -> None:
    """Refuse to verify these encoders if one has no reference. `fix` says what to do for that one."""
    chosen = [cls for cls in converters if cls.encoder in encoders]
    if lacking := [cls.encoder for cls in chosen if not cls.has_reference]:
        others = "".join(f". --only {cls.encoder} can be verified" for cls in chosen if cls.has_reference)
        raise UsageError(f"{_no_reference(chosen[0].family, lacking)}. {fix}{others}")


def _no_reference(family: str, encoders: Sequence[str]) -> str:
    return (
        f"vlmconv has no reference for {family}'s {' or '.join(encoders)} encoder, so no file of it can be verified; "
        f"the family is compared with {CONVERTER_ONLY}"
    )


def _processor_differences(converter: AnyConverter, hparams: Hparams) -> Iterator[tuple[Difference, dict[str, int]]]:
    """Each with the runtime's values of the settings in question."""
    processor = converter.processor
    if converter.resample is not None and processor.has("resample"):
        stated = processor.integer("resample", minimum=0, maximum=len(_FILTERS) - 1)
        if stated != converter.resample:
            filters = f"the {_FILTERS[converter.resample]} filter, but this model's processor uses {_FILTERS[stated]}"
            yield (
                OTHER_FILTER.detailed(explanation=f"llama.cpp resizes with {filters}"),
                {"resample": converter.resample},
            )
    if converter.square_input and isinstance(hparams, Vision):
        sizes = {key: size for key in _SIZE_KEYS if isinstance(size := processor.get(key), int | float)}
        if others := {key: hparams.image_size for key, size in sizes.items() if size != hparams.image_size}:
            explanation = f"{OTHER_SIZE.explanation}, {hparams.image_size}, but this model's processor has"
            stated_sizes = some(f"{key} {sizes[key]}" for key in others)
            yield OTHER_SIZE.detailed(explanation=f"{explanation} {stated_sizes}"), others


def _token_ceiling(graph: Graph) -> Iterator[str]:
    """The file holds the processor's limit, which may be far above the one that llama.cpp takes in its absence."""
    if not isinstance(graph, Dynamic) or not (graph.default_cells and graph.reads_limits):
        return
    ceiling, tokens = graph.default_cells[1], graph.image(*ORDINARY).tokens
    if graph.with_token_flags(None, ceiling).image(*ORDINARY).tokens < tokens:
        mask = graph.mask_bytes(tokens)
        memory = f" and an attention mask of {mask / 2**30:.0f} GiB" if mask else ""
        yield (
            f"the file has the processor's limit, so a 12-megapixel photograph costs {tokens} tokens{memory}, where "
            f"llama.cpp's own ceiling is {ceiling}. To lower it, run llama.cpp with --image-max-tokens {ceiling}"
        )


def _unchecked(converter: AnyConverter, graph: Graph) -> Iterator[str]:
    """A plugin gets the checks of a built-in family only as far as it supplies a graph and a reference."""
    if converter.declaration in built_in_models():
        return
    if not graph.complete:
        yield (
            f"the plugin for {converter.family} has no graph for projector type {quoted(graph.projector)}, so the "
            "file's keys, tensor names and shapes are unchecked, and llama.cpp ignores those that it does not know"
        )
        in_blocks = {re.sub(r"\d+", "0", name, count=1) for name in graph.tensors if ".blk." in name}
        if unusual := sorted(name for name in in_blocks if not _BLOCK_TENSOR.fullmatch(name)):
            yield f"llama.cpp's usual block has no {some(unusual)}; check the spelling"
    elif keys := unread_keys(graph):
        yield f"the graph of projector type {quoted(graph.projector)} does not read {some(keys)}"
    if not has_reference(converter.declaration):
        yield f"the plugin for {converter.family} has no reference, so its files are unchecked against the model"
