"""Where a result goes."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from vlmconv.core.errors import OutputError
from vlmconv.core.text import plain_name
from vlmconv.pipeline.options import Location, locations
from vlmconv.writing.atomic import Output


def names_a_file(outfile: Location | None) -> bool:
    given = os.fspath(outfile or ".")
    return not (given.endswith(("/", os.sep)) or os.path.isdir(os.path.expanduser(given)))


def mmproj_output(outfile: Location | None, name: str, outtype: str, force: bool, origin: str) -> Output:
    return Output(output_path(outfile, name, outtype), force, origin, names_a_file(outfile), "--outfile")


def origin_of(source: object, options: Mapping[str, Any]) -> str:
    """Identifies the source for the overwrite rule. It stays the same when weights, settings or types change."""

    def identity(place: object) -> str:
        if not isinstance(place, str | os.PathLike):
            return f"in memory {os.getpid()} {id(place)}"
        path = os.path.expanduser(place)
        return os.path.realpath(path) if os.path.exists(path) else path

    places = [source, *locations(options.get("base")), *locations(options.get("lora"))]
    return repr([*map(identity, places), options.get("revision"), options.get("only")])


def output_path(outfile: Location | None, name: str, outtype: str) -> Path:
    """Resolve `--outfile` as llama.cpp's converter does: a folder gets the default name, and `{ftype}` is filled in."""
    path = Path(os.path.expanduser(outfile or "."))
    if not names_a_file(outfile):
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
