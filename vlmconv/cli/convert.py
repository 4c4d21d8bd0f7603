"""vlmconv convert"""

import argparse

from vlmconv.api.convert import convert
from vlmconv.api.options import ENCODERS, Options
from vlmconv.cli import arguments, plans
from vlmconv.cli.console import Console
from vlmconv.cli.peer_flags import add_peer_flags, refuse_peer_flags
from vlmconv.conversion.workarounds import RUNTIMES
from vlmconv.errors import UsageError
from vlmconv.quant.encoding import backend

_RUN_OPTIONS = ("outfile", "threads", "force", "dry_run", "verify", "depfile")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Command lines written for llama.cpp's convert_hf_to_gguf.py --mmproj run unchanged."
    parser.add_argument("source", metavar="SOURCE", nargs="?", help="a folder or a hub id")
    arguments.add_output_arguments(parser)
    arguments.add_policy_arguments(parser)
    arguments.add_source_arguments(parser)
    parser.add_argument("--only", choices=ENCODERS, help="write one encoder of several")
    parser.add_argument("--runtime", choices=RUNTIMES, help="whose faults to work around (default: current)")
    parser.add_argument("--exact-clip", action="store_true", help="make LLaVA's CLIP tower exact with one more block")
    parser.add_argument("--model-name", metavar="NAME", help="the value of general.name")
    parser.add_argument("--metadata", metavar="FILE", help="a JSON file of general.* authorship keys")
    parser.add_argument("--verify", action="store_true", help="verify the file before it takes its name")
    parser.add_argument("--depfile", metavar="PATH", help="write the list of input files for Make, Ninja or CMake")
    add_peer_flags(parser)


def execute(args: argparse.Namespace, console: Console) -> int:
    refuse_peer_flags(args)
    if args.print_supported_models:
        from vlmconv.cli import models

        return models.execute(args, console)
    if args.source is None:
        raise UsageError("name a SOURCE: a checkpoint folder or a hub id")
    slow = " (the C extension is not in use; install again with a C compiler for full speed)"
    console.detail(f"kernel: {backend()}{slow if backend() == 'numpy' else ''}")
    options = arguments.given(args, (*Options.__optional_keys__, *_RUN_OPTIONS))
    result = convert(args.source, progress=console.progress, **options)
    console.advise(result.plan.warnings, result.plan.notes)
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
