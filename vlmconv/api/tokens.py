"""`tokens`: how many tokens of context images, audio and videos take."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack, cast

from vlmconv.core.errors import FormatError, UsageError
from vlmconv.core.findings import Findings
from vlmconv.core.text import printable, shell_line
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.pipeline.opening import Source
from vlmconv.pipeline.options import Location, Options, SourceOptions, check_options
from vlmconv.pipeline.planning import draft_source
from vlmconv.preprocessing.media_sizes import audio_seconds, image_size, video_size
from vlmconv.projectors.batches import UBATCH, batch_flags, batch_needed
from vlmconv.projectors.graphs import Graph, Layout, graphs_of
from vlmconv.projectors.prompts import expand_prompt

Image = Location | tuple[int, int]
AudioInput = Location | float
Video = str | tuple[int, int, int]


@dataclass(frozen=True)
class Cost:
    kind: str
    input: str
    #: Width and height after resizing, and columns and rows of tiles, where they apply.
    resized: tuple[int, int] | None
    grid: tuple[int, int] | None
    #: The embeddings that llama.cpp produces. Marker tokens come on top.
    tokens: int
    #: Those that the model's own processor produces; None if that is not known.
    training_tokens: int | None
    differs: bool
    #: What llama-server and llama-mtmd-cli leave of `tokens` with their default `n_ubatch`, if that is less.
    capped_tokens: int | None = None


@dataclass(frozen=True)
class TokensResult:
    file: Path
    inputs: tuple[Cost, ...]
    #: The sums over all inputs.
    tokens: int
    training_tokens: int | None
    #: The prompt with its placeholders expanded, and the ids of the markers in it if a source was given.
    prompt: str | None
    marker_ids: Mapping[str, int | None]
    warnings: tuple[str, ...] = ()


def tokens(
    file: Location,
    *,
    image: Image | Sequence[Image] = (),
    audio: AudioInput | Sequence[AudioInput] = (),
    video: Video | Sequence[Video] = (),
    prompt: str | None = None,
    source: Source | None = None,
    **options: Unpack[SourceOptions],
) -> TokensResult:
    """Count tokens from the file's header.

    An image is "WxH", (width, height) or a path; audio is seconds, or a WAV, MP3 or FLAC file; a video is "WxH:FRAMES"
    or (width, height, frames). With `source`, training counts follow that checkpoint's settings, not the file's.
    """
    check_options(options)
    mmproj = read_mmproj(file, whole=False)
    graphs = {graph.modality: graph for graph in graphs_of(mmproj.metadata, mmproj.tensors)}
    rate = graphs["audio"].sample_rate if "audio" in graphs else 16000
    requests = [
        *(("image", item, image_size(item)) for item in _several(image, 2)),
        *(("audio", item, (audio_seconds(item, rate),)) for item in _several(audio, 0)),
        *(("video", item, video_size(item)) for item in _several(video, 3)),
    ]
    if not requests and prompt is None:
        raise UsageError("name at least one input: --image WxH, --audio SECONDS or --video WxH:FRAMES")
    trained, checkpoint = graphs, None
    if source is not None:
        encoders = ["video" if graph.takes_video else graph.modality for graph in graphs.values()]
        chosen = cast(Options, {**options, "accept": "all", "only": encoders[0] if len(encoders) == 1 else None})
        draft, job = draft_source(source, chosen)
        trained = {graph.modality: graph for graph in graphs_of(draft.metadata, draft.tensors)}
        checkpoint = job.checkpoint
    costs, layouts, findings = [], [], Findings()
    for kind, item, measures in requests:
        modality = "audio" if kind == "audio" else "vision"
        if modality not in graphs:
            raise UsageError(f"{mmproj.path} has no {modality} encoder, so it takes no {kind}")
        try:
            layout, training = _count(graphs[modality], trained.get(modality, graphs[modality]), kind, measures)
            capped = _capped(graphs[modality], layout, kind, measures, findings)
        except (FormatError, ArithmeticError) as error:
            inspect = shell_line(["vlmconv", "inspect", mmproj.path])
            raise FormatError(f"cannot count tokens with {mmproj.path}: {error}. Run `{inspect}`") from None
        label = "x".join(map(str, item)) if isinstance(item, tuple) else printable(str(item))
        differs = training not in (None, layout.tokens)
        costs.append(Cost(kind, label, layout.size, layout.grid, layout.tokens, training, differs, capped))
        layouts.append((kind, layout))
    known = [cost.training_tokens for cost in costs if cost.training_tokens is not None]
    expanded = None if prompt is None else expand_prompt(prompt, layouts, list(graphs.values()))
    markers = _markers(layouts, list(graphs.values())) if checkpoint else []
    return TokensResult(
        file=mmproj.path,
        inputs=tuple(costs),
        tokens=sum(cost.tokens for cost in costs),
        training_tokens=sum(known) if len(known) == len(costs) else None,
        prompt=expanded,
        marker_ids={marker: checkpoint.token_id(marker) for marker in markers} if checkpoint else {},
        warnings=tuple(findings.warnings),
    )


def _several(value: Any, numbers: int) -> list[Any]:
    """One input or many, where a tuple of that many `numbers` is one."""
    if value is None:
        return []
    if isinstance(value, str) or not isinstance(value, Sequence):
        return [value]
    return [tuple(value)] if numbers and value and all(isinstance(item, int) for item in value) else list(value)


def _count(graph: Graph, trained: Graph, kind: str, measures: Sequence[Any]) -> tuple[Layout, int | None]:
    if kind == "audio":
        samples = max(round(measures[0] * graph.sample_rate), 1)
        return graph.audio(samples), trained.trained_audio(samples)
    if kind == "video":
        return graph.video(*measures), trained.trained_video(*measures)
    return graph.image(*measures), trained.trained_image(*measures)


def _capped(graph: Graph, layout: Layout, kind: str, measures: Sequence[Any], findings: Findings) -> int | None:
    """The tokens that are left where the stock programs shrink an image to fit it in one physical batch."""
    needed = batch_needed(graph, layout)
    if needed is None:
        return None
    capped = _count(graph.with_token_flags(None, UBATCH), graph, kind, measures)[0].tokens
    effect = "shrink it to fit" if capped < layout.tokens else "cannot decode it"
    findings.warn(
        f"this model reads an image in one batch, so llama-server and llama-mtmd-cli {effect} if it has more "
        f"tokens than n_ubatch, {UBATCH} by default; run them with {' '.join(batch_flags(needed))}"
    )
    return capped if capped < layout.tokens else None


def _markers(layouts: Sequence[tuple[str, Layout]], graphs: Sequence[Graph]) -> list[str]:
    text = "".join(part for _, layout in layouts for part in layout.parts if isinstance(part, str))
    declared = [marker for graph in graphs for marker in graph.markers if marker.strip() and marker in text]
    return list(dict.fromkeys([*re.findall(r"<[^<>]+>|\[[A-Z_]+\]", text), *declared]))
