"""vlmconv lock"""

import argparse

from vlmconv.cli.console import Console
from vlmconv.cli.targets import add_target_arguments, run_on_targets
from vlmconv.locking.commands import lock


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    parser.add_argument("--upgrade", action="store_true", help="resolve hub revisions and the type `auto` again")


def execute(args: argparse.Namespace, console: Console) -> int:
    return run_on_targets(lock, "upgrade", args, console)
