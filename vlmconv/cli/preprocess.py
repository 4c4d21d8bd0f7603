"""vlmconv preprocess"""

import argparse
from collections.abc import Iterator

from vlmconv.api.preprocess import PreprocessResult, preprocess
from vlmconv.cli import arguments
from vlmconv.cli.console import Console, table
from vlmconv.core.text import counted
from vlmconv.pipeline.options import SourceOptions
from vlmconv.preprocessing.preparing import PreprocessedImage

PREPROCESSOR_OPTIONS = ("source", "background", "threads", *SourceOptions.__optional_keys__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="an mmproj")
    parser.add_argument("image", metavar="IMAGE", nargs="+", help="an image, or a folder of them")
    parser.add_argument("--output", "-o", metavar="PATH", required=True, help="a .png for one image, or a folder")
    parser.add_argument("--force", action="store_true", help="overwrite files that were not made from the same images")
    add_preprocessor_arguments(parser)


def add_preprocessor_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--source", metavar="SOURCE", help="the checkpoint, for processor settings that the mmproj lacks"
    )
    parser.add_argument(
        "--background",
        metavar="COLOUR",
        help="fill transparent areas with this colour (default: drop the alpha channel)",
    )
    arguments.add_threads_argument(parser)
    arguments.add_source_arguments(parser)


def execute(args: argparse.Namespace, console: Console) -> int:
    options = arguments.given(args, ("force", *PREPROCESSOR_OPTIONS))
    result = preprocess(args.file, args.image, args.output, progress=console.progress, **options)
    console.advise((), result.notes)
    return console.result(result, _lines(result))


def _lines(result: PreprocessResult) -> Iterator[str]:
    header = ("output", "original", "size", "tokens", "scale back", "offset", "result")
    yield from table([header, *map(_row, result.images)], right=[3])
    remains = dict.fromkeys(remainder for image in result.images for remainder in image.remains)
    yield from (f"{remainder.name}: {remainder.explanation}. {remainder.advice}" for remainder in remains)
    flags = f". Run llama.cpp with {' '.join(result.flags)}" if result.flags else ""
    yield f"Wrote {counted(len(result.images), 'image')} for {result.family}{flags}"


def _row(image: PreprocessedImage) -> tuple[object, ...]:
    sizes = ("{}x{}".format(*size) for size in (image.original_size, image.size))
    way_back = ("{:.6g}, {:.6g}".format(*pair) for pair in (image.scale, image.offset))
    remains = ", ".join(dict.fromkeys(remainder.name for remainder in image.remains))
    return image.output, *sizes, image.tokens, *way_back, "exact" if image.exact else f"not exact: {remains}"
