"""Flags that several commands share."""

import argparse
from collections.abc import Iterable
from typing import Any

from vlmconv.quant.policy import OUTTYPES


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("source")
    group.add_argument("--revision", help="the hub's branch, tag or commit (default: main)")
    group.add_argument("--base", metavar="SOURCE", help="a checkpoint that supplies absent configs or an absent tower")
    group.add_argument("--lora", metavar="SOURCE", action="append", help="merge a PEFT adapter (repeatable)")
    group.add_argument(
        "--set", metavar="KEY=VALUE", action="append", help="supply or override one setting (repeatable)"
    )


def add_policy_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("tensor types")
    group.add_argument("--outtype", metavar="TYPE", help=f"one of {', '.join(OUTTYPES)} (default: auto)")
    group.add_argument(
        "--tensor-type",
        metavar="REGEX=TYPE",
        action="append",
        help="the type of matching tensors; the first match wins",
    )
    group.add_argument("--max-size", metavar="SIZE", help="choose types for the least error within a size, such as 66M")
    group.add_argument("--calibrate", metavar="DIR", help="images or sounds to measure on, or a saved calibration")
    group.add_argument("--save-calibration", metavar="FILE", help="keep the measurements, to use them again")


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("output")
    group.add_argument(
        "--outfile", "-o", metavar="PATH", help="a file, in whose name {ftype} is filled in, or a folder"
    )
    group.add_argument("--force", action="store_true", help="replace a file that is not an mmproj")
    group.add_argument("--dry-run", action="store_true", help="show the plan and write nothing")
    add_threads_argument(parser)


def add_threads_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, metavar="N", help="workers (default: one for each core)")


def given(args: argparse.Namespace, names: Iterable[str]) -> Any:
    """The named options that were given, as keyword arguments."""
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}
