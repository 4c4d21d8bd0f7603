"""vlmconv models"""

import argparse
import textwrap
from collections.abc import Iterator, Sequence

from vlmconv.api.models import ORIGINAL, UNCHECKED, Family, models
from vlmconv.cli.console import Console, table
from vlmconv.conversion.converter import CONVERTER_ONLY
from vlmconv.core.errors import UsageError
from vlmconv.core.text import quoted

_COLUMNS = 80
_SHORT = {ORIGINAL: "the model", CONVERTER_ONLY: "converter only", UNCHECKED: "unchecked"}
_NOTES = {
    " *": "* llama.cpp cannot load such a file; `vlmconv encode` runs it.",
    "converter only": "converter only: compared with llama.cpp's converter, not with the model.",
    "": "`vlmconv models NAME` shows architectures and known differences.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "matching", metavar="NAME", nargs="?", help="show in full the families with this in any of their names"
    )


def execute(args: argparse.Namespace, console: Console) -> int:
    matching = getattr(args, "matching", None)
    families = models(matching or "")
    if not families:
        raise UsageError(f"no family has {quoted(matching)} in its names; `vlmconv models` lists all")
    # A script that was written for llama.cpp's converter looks for architectures in this list.
    in_full = matching or getattr(args, "print_supported_models", False)
    lines = [line for family in families for line in _details(family)] if in_full else _overview(families)
    return console.result({"families": families}, lines)


def _overview(families: Sequence[Family]) -> list[str]:
    rows = [("family", "encoder", "projector", "compared with")]
    for family in families:
        compared = _SHORT[family.reference]
        rows.append((family.name, _encoder(family), family.projector + " *" * (not family.runs_in_llama_cpp), compared))
    lines = table(rows)
    return [*lines, "", *(note for mark, note in _NOTES.items() if any(mark in line for line in lines))]


def _details(family: Family) -> Iterator[str]:
    yield f"{family.name}, {_encoder(family)}"
    facts = [
        ("architectures", ", ".join(family.architectures)),
        ("model types", ", ".join(family.model_types)),
        ("examples", ", ".join(family.examples)),
        ("layouts", family.layouts),
        ("projector", family.projector + ("" if family.runs_in_llama_cpp else ", which only `vlmconv encode` runs")),
        ("compared with", family.reference),
        *(("difference", text) for text in family.differences),
    ]
    for name, text in facts:
        label = f"  {name:15}"
        yield from textwrap.wrap(
            text, _COLUMNS, initial_indent=label, subsequent_indent=" " * len(label), break_on_hyphens=False
        )
    yield ""


def _encoder(family: Family) -> str:
    return f"--only {family.encoder}" if family.on_request else family.encoder
