"""What a server must be told to run an exported folder as the model was trained, from the folder's files alone."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vlmconv.core.config import Config, Document, SettingsLog
from vlmconv.core.errors import FormatError, UsageError
from vlmconv.core.findings import Findings
from vlmconv.exporting.layout import ExportedFolder
from vlmconv.exporting.samples import NoFormat, Samples
from vlmconv.exporting.text_model import TextModel, read_text_model
from vlmconv.mmproj.reader import GgufFile, read_mmproj
from vlmconv.projectors.batches import batch_flags, batch_needed
from vlmconv.projectors.graphs import Graph, Layout, graphs_of
from vlmconv.projectors.graphs.dynamic import Dynamic
from vlmconv.projectors.rewrites import as_loaded

END_TOKEN = "tokenizer.ggml.eos_token_id"
#: The GGUF's keys for sampling, each with llama-server's flag and Ollama's parameter.
SAMPLING = {
    "general.sampling.temp": ("--temp", "temperature"),
    "general.sampling.top_k": ("--top-k", "top_k"),
    "general.sampling.top_p": ("--top-p", "top_p"),
    "general.sampling.min_p": ("--min-p", "min_p"),
    "general.sampling.penalty_repeat": ("--repeat-penalty", "repeat_penalty"),
}
#: Tokens beside the largest input, for the question and the answer; and the least that a short context leaves.
_ROOM, _LEAST_ROOM = 4096, 512
#: A photograph both ways, a square and a panorama; and seconds of audio.
_LARGE_IMAGES, _LONG_AUDIO = ((4032, 3024), (3024, 4032), (4096, 4096), (8192, 2048)), 300
_BOX_TOKEN = re.compile(r"<[|/]*(\w*box\w*|quad_\w+|point\w*|ref|det|loc_?[0-9]+|doctag)\|?>")


@dataclass(frozen=True)
class Needs:
    """The settings that every server needs, whatever it calls them."""

    graphs: tuple[Graph, ...]
    context: int
    #: The physical batch that holds an image which is read non-causally, if the default does not.
    batch: int | None
    #: Values for --image-min-tokens and --image-max-tokens, where llama.cpp's own are not the model's.
    image_tokens: tuple[int, int] | None
    #: The vocabulary marks boxes with control tokens, which llama-server leaves out of an answer.
    has_box_tokens: bool
    #: The template's switch for reasoning is off by default, and so was off in training.
    reasoning_off: bool
    #: By GGUF key: what the fine-tune sets differently from the text model's file.
    overrides: Mapping[str, float]
    #: The texts that end an answer, the usual one first.
    stops: tuple[str, ...]


def server_flags(folder: ExportedFolder, needs: Needs | None = None) -> list[str]:
    """All of llama-server's arguments for a folder, but its address."""
    if folder.text_model is None:
        raise UsageError(f"{folder.mmproj.parent} has no text model. Export it again without --no-text-model")
    needs = needs or folder_needs(folder)
    flags = ["-m", str(folder.text_model), "--mmproj", str(folder.mmproj)]
    if folder.text_lora:
        flags += ["--lora", _csv_field(str(folder.text_lora))]
    if folder.template:
        flags += ["--jinja", "--chat-template-file", str(folder.template)]
    flags += ["-c", str(needs.context), *" ".join(batch_flags(needs.batch) if needs.batch else ()).split()]
    if needs.image_tokens:
        flags += ["--image-min-tokens", str(needs.image_tokens[0]), "--image-max-tokens", str(needs.image_tokens[1])]
    if needs.has_box_tokens:  # --special also prints the end token, unless that is a stop word.
        flags += ["--special", *(["-r", needs.stops[0]] if needs.stops else [])]
    if needs.reasoning_off:
        flags += ["--reasoning", "off"]
    for key, value in needs.overrides.items():
        flags += [SAMPLING[key][0], str(value)] if key in SAMPLING else ["--override-kv", f"{key}=int:{value}"]
    return flags


def folder_needs(folder: ExportedFolder) -> Needs:
    assert folder.text_model is not None
    model = read_text_model(folder.text_model)
    template = folder.template.read_text("utf-8-sig", "replace") if folder.template else model.chat_template
    samples = Samples(template, str(folder.template or model.path)) if template else None
    return needs_of(read_mmproj(folder.mmproj), model, samples, _read_overrides(folder.overrides))


def needs_of(mmproj: GgufFile, model: TextModel, samples: Samples | None, overrides: Mapping[str, float]) -> Needs:
    graphs = graphs_of(mmproj.metadata, as_loaded(mmproj.metadata, mmproj.tensors))
    trained_context = model.get(f"{model.architecture}.context_length", "UINT32") or 1 << 31
    image_tokens = _image_tokens(graphs[0], trained_context)
    if image_tokens:
        graphs[0] = graphs[0].with_token_flags(*image_tokens)
    inputs = [(graph, layout) for graph in graphs for layout in _large_inputs(graph)]
    longest = max((max(_length(layout), graph.most_tokens or 0) for graph, layout in inputs), default=0)
    return Needs(
        graphs=tuple(graphs),
        context=min(max(-(-(longest + _ROOM) // 1024) * 1024, 2 * _ROOM), trained_context),
        batch=max(filter(None, (batch_needed(*each) for each in inputs)), default=None),
        image_tokens=image_tokens,
        has_box_tokens=any(map(_BOX_TOKEN.fullmatch, model.control_tokens())),
        reasoning_off=bool(samples and samples.thinks_only_if_asked),
        overrides=overrides,
        stops=_stops(model, samples, overrides),
    )


def _image_tokens(graph: Graph, context: int) -> tuple[int, int] | None:
    """The processor's limits, as far as the context holds them. Older builds read none from the file."""
    if not isinstance(graph, Dynamic) or graph.default_cells is None:
        return None
    from vlmconv.preprocessing.geometry import geometry_class

    empty, geometry = Config(Document("", {}), SettingsLog(Findings())), geometry_class(graph)
    limits = geometry(graph, graph, empty, empty, False).token_limits if geometry else None
    least, most = limits or graph.default_cells
    most = min(most, max(context - _LEAST_ROOM, context // 2))
    is_default = (least, most) == graph.default_cells and graph.most_tokens == most
    return None if is_default else (min(least, most), most)


def _large_inputs(graph: Graph) -> Sequence[Layout]:
    with suppress(UsageError):  # Its tokens cannot be counted.
        if graph.modality == "audio":
            return [graph.audio(_LONG_AUDIO * graph.sample_rate)]
        return [graph.image(*size) for size in _LARGE_IMAGES]
    return []


def _length(layout: Layout) -> int:
    """With a few tokens for each marker."""
    return layout.tokens + 4 * len(layout.parts)


def _stops(model: TextModel, samples: Samples | None, overrides: Mapping[str, float]) -> tuple[str, ...]:
    stops = [model.token("eos"), model.token("eot")]
    with suppress(NoFormat):
        following = samples.chat_format(model.template_tokens).after_answer.strip() if samples else ""
        tokens = [token for token in model.special_tokens() if token.strip() and following.startswith(token)]
        stops.insert(0, max(tokens, key=len, default=following.partition("\n")[0].strip()))
    if END_TOKEN in overrides:
        stops.insert(0, model.token_text(int(overrides[END_TOKEN])))
    return tuple(dict.fromkeys(filter(None, stops)))


def _read_overrides(path: Path | None) -> dict[str, float]:
    """Only numbers under known keys, since a folder may come from anyone and these become flags."""
    try:
        stated = json.loads(path.read_bytes()) if path else {}
        if all(key in (*SAMPLING, END_TOKEN) and type(value) in (int, float) for key, value in stated.items()):
            return dict(stated)
    except (OSError, ValueError, AttributeError):
        pass
    raise FormatError(f"{path} must be a JSON object of numbers, under the keys that `export` writes. Export again")


def _csv_field(text: str) -> str:
    """--lora takes a list in CSV."""
    return '"{}"'.format(text.replace('"', '""')) if re.search('[,"]', text) else text
