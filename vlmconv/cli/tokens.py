"""vlmconv tokens"""

import argparse
from collections.abc import Iterator

from vlmconv.api.tokens import TokensResult, tokens
from vlmconv.cli import arguments
from vlmconv.cli.console import Console, table
from vlmconv.pipeline.options import SourceOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="an mmproj")
    parser.add_argument("--image", metavar="WxH|PATH", action="append", help="a size or an image file (repeatable)")
    parser.add_argument(
        "--audio", metavar="SECONDS|PATH", action="append", help="a duration, or a WAV, MP3 or FLAC file (repeatable)"
    )
    parser.add_argument("--video", metavar="WxH:FRAMES", action="append", help="a size and a frame count (repeatable)")
    parser.add_argument("--prompt", help="show this prompt with its <image>, <audio> and <video> expanded")
    parser.add_argument("--source", metavar="SOURCE", help="the checkpoint, for marker ids and its processor settings")
    arguments.add_source_arguments(parser)


def execute(args: argparse.Namespace, console: Console) -> int:
    names = ("image", "audio", "video", "prompt", "source", *SourceOptions.__optional_keys__)
    result = tokens(args.file, **arguments.given(args, names))
    console.advise(result.warnings)
    return console.result(result, _lines(result))


def _lines(result: TokensResult) -> Iterator[str]:
    rows: list[tuple[object, ...]] = [("input", "resized", "grid", "tokens", "in training", "")]
    for cost in result.inputs:
        sizes = (_pair(cost.resized), _pair(cost.grid))
        capped = f"{cost.capped_tokens} at the default n_ubatch" if cost.capped_tokens else ""
        flag = "; ".join(filter(None, ["differs" if cost.differs else "", capped]))
        rows.append((f"{cost.kind} {cost.input}", *sizes, cost.tokens, _count(cost.training_tokens), flag))
    if len(result.inputs) > 1:
        rows.append(("total", "", "", result.tokens, _count(result.training_tokens), ""))
    yield from table(rows, right=[3, 4])
    if result.prompt is not None:
        yield from ("", result.prompt)
    if result.marker_ids:
        yield ""
        yield from table([("marker", "id"), *((marker, _count(id_)) for marker, id_ in result.marker_ids.items())])


def _pair(pair: tuple[int, int] | None) -> str:
    return f"{pair[0]}x{pair[1]}" if pair else "-"


def _count(count: int | None) -> object:
    return "unknown" if count is None else count
