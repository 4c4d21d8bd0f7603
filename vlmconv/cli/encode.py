"""vlmconv encode"""

import argparse

from vlmconv.api.encode import encode
from vlmconv.cli import arguments, runtime_flags
from vlmconv.cli.console import Console
from vlmconv.core.text import counted
from vlmconv.pipeline.options import OUTPUT
from vlmconv.runtime.media import FRAMES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="an mmproj")
    inputs = parser.add_mutually_exclusive_group(required=True)
    inputs.add_argument("--image", metavar="PATH", help="an image")
    inputs.add_argument("--video", metavar="PATH", help="a video, or a folder of frames")
    inputs.add_argument("--audio", metavar="PATH", help="an audio file")
    parser.add_argument("--output", "-o", metavar="OUT.npy", required=True, help="where to save the float32 embeddings")
    parser.add_argument("--frames", type=int, metavar="N", help=f"frames to sample from a video (default: {FRAMES})")
    runtime_flags.add_arguments(parser)
    arguments.add_options(parser, {name: OUTPUT[name] for name in ("force", "threads")})


def execute(args: argparse.Namespace, console: Console) -> int:
    names = ("image", "video", "audio", "frames", "output", "force", "threads", *runtime_flags.NAMES)
    result = encode(args.file, **arguments.given(args, names))
    shape = f"{counted(result.tokens, 'embedding')} of width {result.width}"
    return console.result(result, [f"Wrote {result.output}: {shape}, from {result.input} in {result.runtime}"])
