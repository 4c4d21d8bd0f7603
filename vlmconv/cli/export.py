"""vlmconv export"""

import argparse
from collections.abc import Iterator
from dataclasses import replace

from vlmconv.api.export import ExportResult, export
from vlmconv.cli import arguments, plans
from vlmconv.cli.console import Console, plain, table
from vlmconv.core.option import TEXTS, Option
from vlmconv.core.text import size_text
from vlmconv.pipeline.options import BUILDING, OUTPUT, PolicyOptions, all_options, declared
from vlmconv.text_models import TEXT_TYPES

_TEXT = {
    "text_type": Option(f"one of {', '.join(TEXT_TYPES)}", "TYPE", default="auto", form=TEXTS),
    "imatrix": Option("llama.cpp's importance matrix, for a quantized text model", "FILE"),
    "no_text_model": Option("write only the mmproj files"),
    "text_model": Option("for an adapter: copy its base's text GGUF and add a LoRA file, for llama-server", "GGUF"),
    "llama_cpp": Option("have this clone's converter write it, for an architecture that vlmconv lacks", "DIR"),
    "trust_remote_code": Option("let llama.cpp's converter run the checkpoint's tokenizer code"),
}
_OUTPUT = {
    "force": Option("write into a folder that holds other or edited files"),
    "dry_run": OUTPUT["dry_run"],
    "threads": OUTPUT["threads"],
    **BUILDING,
    "verify": Option("verify the mmproj and the text model together, before the folder takes its name"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a folder or a hub id, of a model or an adapter")
    output = parser.add_argument_group("output")
    output.add_argument("--output", "-o", metavar="DIR", required=True, help="the folder to write")
    arguments.add_options(output, _OUTPUT)
    arguments.add_options(parser.add_argument_group("text model"), _TEXT)
    types = declared(PolicyOptions)
    types["outtype"] = replace(types["outtype"], form=TEXTS)
    arguments.add_options(parser.add_argument_group("tensor types of the mmproj"), types)
    arguments.add_source_arguments(parser)
    arguments.add_content_arguments(parser)


def execute(args: argparse.Namespace, console: Console) -> int:
    options = arguments.given(args, (*all_options(), *_TEXT, *_OUTPUT))
    result = export(args.source, args.output, progress=console.progress, **options)
    console.advise(result.warnings, result.notes)
    data = plain(replace(result, mmprojs=())) | {"mmprojs": list(map(plans.result_json, result.mmprojs))}
    return console.result(data, _lines(result, args.dry_run), ok=result.written or args.dry_run)


def _lines(result: ExportResult, is_dry: bool) -> Iterator[str]:
    if is_dry:
        for mmproj in result.mmprojs:
            yield from plans.dry_run_lines(mmproj)
        yield from (f"Would write {path}" for path in (*result.text_models, result.text_lora) if path)
        return
    if checks := [check for mmproj in result.mmprojs for check in mmproj.verification]:
        from vlmconv.cli.verify import result_lines

        yield from (line for check in checks for line in result_lines(check))
    if not result.written:
        yield f"Verification failed, so {result.folder} was not written"
        return
    yield f"Wrote {result.folder} in {result.seconds:.1f} s"
    yield from table([("", name, size_text((result.folder / name).stat().st_size)) for name in result.files], right=[2])
    if result.commands:
        yield "Run it:"
        yield from (f"  {command}" for command in result.commands)
