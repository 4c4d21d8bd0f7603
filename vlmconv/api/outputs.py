"""Where a result goes."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from vlmconv.api.options import Location
from vlmconv.errors import OutputError
from vlmconv.text import plain_name


def output_path(outfile: Location | None, name: str, outtype: str) -> Path:
    """Resolve `--outfile` as llama.cpp's converter does: a folder gets the default name, and `{ftype}` is filled in."""
    given = os.fspath(outfile or ".")
    path = Path(os.path.expanduser(given))
    if given.endswith(("/", os.sep)) or os.path.isdir(path):
        return path / f"mmproj-{plain_name(name)}-{outtype}.gguf"
    filled = re.sub(r"\{(ftype|outtype|)\}", outtype, path.name)
    return path.with_name(re.sub(r"\{(FTYPE|OUTTYPE)\}", outtype.upper(), filled))


def guard_inputs(outputs: Iterable[Location | None], inputs: Iterable[Path]) -> None:
    """Not even `--force` may replace a file of the checkpoint."""
    read = set(map(_identity, inputs))
    for output in outputs:
        if output and _identity(output) in read:
            raise OutputError(f"{output} is an input of this run; choose another output")


def _identity(path: Location) -> object:
    """Where the file system ignores case, two real paths can name one file."""
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)
