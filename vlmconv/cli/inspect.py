"""vlmconv inspect"""

import argparse
from collections.abc import Iterator

from vlmconv.api.inspect import InspectResult, inspect
from vlmconv.cli.console import Console, table
from vlmconv.core.text import counted, quoted, shape_text, size_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", nargs="+", help="mmproj files, or an exported folder")
    parser.add_argument("--text-model", metavar="GGUF", help="also check that this text model matches the mmproj")
    parser.add_argument("--tensors", action="store_true", help="list all tensors")


def execute(args: argparse.Namespace, console: Console) -> int:
    result = inspect(args.file, text_model=args.text_model)
    results, lines = (result, *result.others), list[str]()
    for each in results:
        console.advise(f"{each.file}: {warning}" if result.others else warning for warning in each.warnings)
        lines += [*_lines(each, args), ""]
    failed = sum(bool(each.faults) for each in results)
    summary = f"Errors in {failed} of {len(results)} files" if failed else f"No errors found in {len(results)} files"
    return console.result(result, [*lines, summary] if result.others else lines[:-1], ok=result.ok)


def _lines(result: InspectResult, args: argparse.Namespace) -> Iterator[str]:
    yield f"{result.file}: {size_text(result.size)}, {counted(len(result.tensors), 'tensor')}"
    yield "types: " + ", ".join(f"{name} {size_text(size)}" for name, size in result.bytes_by_type.items())
    if result.encoders:
        yield f"workarounds: {', '.join(result.workarounds) or 'none recorded'}"
    yield from (f"  {sentence}" for sentence in result.requirements)
    for encoder in result.encoders:
        runner = "llama.cpp" if encoder.runs_in_llama_cpp else "`vlmconv encode` only"
        runs = f", runs in {runner}" if not result.faults else ""
        yield ""
        yield f"{encoder.modality}: {encoder.family or 'unknown'}, projector type {encoder.projector or 'none'}{runs}"
        rows = [("embedding width", encoder.row_width or "unknown"), ("markers", " ".join(encoder.markers) or "none")]
        rows += [(key, quoted(value)) for key, value in encoder.settings.items()]
        yield from ("  " + line for line in table(rows))
    if args.tensors:
        yield ""
        listed = [(t.name, shape_text(t.shape), t.type, size_text(t.nbytes)) for t in result.tensors]
        yield from table([("tensor", "shape", "type", "size"), *listed], right=[3])
    yield ""
    yield from (f"error: {error}" for error in result.faults)
    if not result.faults:
        fits = f"; the widths and markers fit {args.text_model}" if args.text_model and result.encoders else ""
        yield f"No errors found{fits}"
