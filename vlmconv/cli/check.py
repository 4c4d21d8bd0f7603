"""vlmconv check"""

import argparse
from functools import partial

from vlmconv.cli.console import Console
from vlmconv.cli.targets import add_target_arguments, run_on_targets
from vlmconv.locking.commands import check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    parser.add_argument("--full", action="store_true", help="also download hub sources, and recompute their hashes")
    parser.add_argument(
        "--skip-absent", action="store_true", help="do not fail for local weights that this machine lacks"
    )


def execute(args: argparse.Namespace, console: Console) -> int:
    return run_on_targets(partial(check, skip_absent=args.skip_absent), "full", args, console)
