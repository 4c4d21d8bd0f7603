"""vlmconv convert"""

import argparse

from vlmconv.api.convert import convert
from vlmconv.cli import arguments, plans
from vlmconv.cli.console import Console
from vlmconv.cli.llama_cpp_flags import add_llama_cpp_flags, refuse_llama_cpp_flags
from vlmconv.conversion.warnings import with_serve_command
from vlmconv.core.errors import UsageError
from vlmconv.mmproj.kernels import backend
from vlmconv.pipeline.options import BUILDING, OUTPUT, all_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "`vlmconv export` writes the text model too. "
        "Command lines written for llama.cpp's convert_hf_to_gguf.py --mmproj run unchanged."
    )
    parser.add_argument("source", metavar="SOURCE", nargs="?", help="a checkpoint folder or a Hugging Face model id")
    arguments.add_output_arguments(parser)
    arguments.add_policy_arguments(parser)
    arguments.add_source_arguments(parser)
    arguments.add_content_arguments(parser)
    arguments.add_options(parser, BUILDING)
    add_llama_cpp_flags(parser)


def execute(args: argparse.Namespace, console: Console) -> int:
    refuse_llama_cpp_flags(args)
    if args.print_supported_models:
        from vlmconv.cli import models

        return models.execute(args, console)
    if args.source is None:
        raise UsageError("name a SOURCE: a checkpoint folder or a hub id")
    slow = " (the C extension is not in use; install again with a C compiler for full speed)"
    console.detail(f"kernel: {backend()}{slow if backend() == 'numpy' else ''}")
    options = arguments.given(args, (*all_options(), *OUTPUT, *BUILDING))
    result = convert(args.source, progress=console.progress, **options)
    served = result.path, "--source", args.source, "--upstream", "URL"
    console.advise(with_serve_command(result.plan.warnings, *served), result.plan.notes)
    if args.dry_run:
        return console.result(plans.result_json(result), plans.dry_run_lines(result))
    lines = []
    if result.verification:
        from vlmconv.cli.verify import result_lines

        lines = [line for verification in result.verification for line in result_lines(verification)]
    lines += (
        plans.written_lines(result) if result.written else [f"Verification failed, so {result.path} was not written"]
    )
    return console.result(plans.result_json(result), lines, ok=result.written)
