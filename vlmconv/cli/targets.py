"""What `lock`, `check` and `build` share on the command line."""

import argparse
from collections.abc import Callable, Iterator

from vlmconv.cli import arguments
from vlmconv.cli.console import Console
from vlmconv.locking.results import TargetResult, TargetsResult

_FAILED = 2


def add_target_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("targets", metavar="TARGET", nargs="*", help="names from the manifest (default: all)")
    parser.add_argument(
        "--manifest", metavar="PATH", help="a manifest or its folder (default: the nearest vlmconv.toml)"
    )
    arguments.add_threads_argument(parser)


def run_on_targets(command: Callable[..., TargetsResult], flag: str, args: argparse.Namespace, console: Console) -> int:
    result = command(progress=console.progress, **arguments.given(args, ("manifest", "targets", "threads", flag)))
    for target in result.targets:
        console.advise(f"{target.name}: {warning}" for warning in target.warnings)
        for line in f"error: {target.name}: {target.error}".split("\n") if target.error else ():
            console.message(line)
    status = console.result(result, (line for target in result.targets for line in _lines(target)), ok=result.ok)
    return _FAILED if any(target.error for target in result.targets) else status


def _lines(target: TargetResult) -> Iterator[str]:
    if target.status == "drift":
        yield f"{target.name}: drift; likely cause: {', '.join(target.causes)}"
        yield from (f"  {detail}" for detail in target.details)
        yield f"  fix: {target.fix}"
    elif target.status in ("built", "skipped"):
        yield f"{target.name}: {'built' if target.status == 'built' else 'skipped, up to date:'} {target.path}"
    else:
        yield f"{target.name}: {target.status}" + (f", sha256 {target.sha256[:16]}" if target.sha256 else "")
    yield from (f"  not checked: {what}" for what in target.unchecked)
