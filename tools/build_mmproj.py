"""A build step that converts a checkpoint only if an input, an option or vlmconv has changed. Copy it as it is.

python tools/build_mmproj.py SOURCE OUTPUT [--outtype TYPE] [--revision COMMIT] [--lora ADAPTER]
"""

import argparse
import json
import shlex
import sys
from pathlib import Path
from typing import Any

import vlmconv


def build_mmproj(source: str, output: Path, **options: Any) -> bool:
    """Bring `output` up to date, and say whether that took a conversion. `options` are those of `vlmconv.convert`."""
    depfile, stamp = output.with_name(output.name + ".d"), output.with_name(output.name + ".stamp")
    request = [vlmconv.__version__, source, options]
    if depfile.exists() and stamp.exists() and stamp.read_text() == _state(request, depfile):
        return False
    result = vlmconv.convert(source, output, depfile=depfile, **options)
    for warning in result.plan.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    stamp.write_text(_state(request, depfile))
    return True


def _state(request: list[Any], depfile: Path) -> str:
    """The request, with the size and time of the output and of every input that the depfile names."""
    text = depfile.read_text("utf-8", "surrogateescape").replace("\\\n", " ").replace("$$", "$")
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.quotes, lexer.commenters = True, "", ""
    paths = [Path(name.removesuffix(":")) for name in lexer]
    files = {str(path): [path.stat().st_size, path.stat().st_mtime_ns] for path in paths if path.exists()}
    return json.dumps([request, files], sort_keys=True, default=str)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("output", type=Path)
    parser.add_argument("--outtype")
    parser.add_argument("--revision")
    parser.add_argument("--lora", action="append")
    args = parser.parse_args()
    try:
        built = build_mmproj(args.source, args.output, outtype=args.outtype, revision=args.revision, lora=args.lora)
    except vlmconv.VlmconvError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"{args.output} {'built' if built else 'is up to date'}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
