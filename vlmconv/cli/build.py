"""vlmconv build"""

import argparse

from vlmconv.cli.console import Console
from vlmconv.cli.targets import add_target_arguments, run_on_targets
from vlmconv.locking.commands import build


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    parser.add_argument(
        "--force", action="store_true", help="overwrite an output path even if it holds something other than an mmproj"
    )


def execute(args: argparse.Namespace, console: Console) -> int:
    return run_on_targets(build, "force", args, console)
