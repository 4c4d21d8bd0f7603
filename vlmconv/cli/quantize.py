"""vlmconv quantize"""

import argparse

from vlmconv.api.quantize import quantize
from vlmconv.cli import arguments, plans
from vlmconv.cli.console import Console
from vlmconv.pipeline.options import OUTPUT, PolicyOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The default type is q8_0. With --tensor-type alone, all other tensors keep their types."
    parser.add_argument("file", metavar="FILE", help="any mmproj, best in f16, bf16 or f32")
    arguments.add_output_arguments(parser)
    arguments.add_policy_arguments(parser)


def execute(args: argparse.Namespace, console: Console) -> int:
    options = arguments.given(args, (*PolicyOptions.__optional_keys__, *OUTPUT))
    result = quantize(args.file, progress=console.progress, **options)
    console.advise(result.plan.warnings, result.plan.notes)
    lines = plans.dry_run_lines(result) if args.dry_run else plans.written_lines(result)
    return console.result(plans.result_json(result), lines)
