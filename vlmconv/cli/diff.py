"""vlmconv diff"""

import argparse
from collections.abc import Iterator

from vlmconv.api.diff import DiffResult, TensorDifference, diff
from vlmconv.cli.console import Console, table
from vlmconv.core.text import counted, quoted, shape_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="an mmproj")
    parser.add_argument("b", metavar="B", help="another mmproj; errors are relative to A")


def execute(args: argparse.Namespace, console: Console) -> int:
    result = diff(args.a, args.b, progress=console.progress)
    return console.result(result, _lines(result), ok=result.same)


def _lines(result: DiffResult) -> Iterator[str]:
    if result.keys:
        rows = [(key.key, _value(key.a, key.type_a), _value(key.b, key.type_b)) for key in result.keys]
        yield from [*table([("key", "A", "B"), *rows]), ""]
    if result.tensors:
        yield from [*table([("tensor", "A", "B", "relative error"), *map(_row, result.tensors)]), ""]
    yield from (f"only in A: {name}" for name in result.only_in_a)
    yield from (f"only in B: {name}" for name in result.only_in_b)
    if result.same:
        yield f"The same keys and {counted(result.equal_tensors, 'tensor')}"
    else:
        differing = len(result.tensors) + len(result.only_in_a) + len(result.only_in_b)
        yield f"{counted(len(result.keys), 'key')} and {counted(differing, 'tensor')} differ"


def _value(value: object, type_name: str | None) -> str:
    return f"{quoted(value, 60)} ({type_name})" if type_name else "absent"


def _row(tensor: TensorDifference) -> tuple[str, str, str, str]:
    error = "shapes differ" if tensor.relative_error is None else f"{tensor.relative_error:.2e}"
    a, b = f"{tensor.type_a} {shape_text(tensor.shape_a)}", f"{tensor.type_b} {shape_text(tensor.shape_b)}"
    return tensor.name, a, b, error
