"""Prints the tables of families and of their known differences, with each error measured on the tests' checkpoints.

python -m tools.families_table [--write] [--keep-errors]
"""

import argparse
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator

import vlmconv
from tests.families.harness import Workbench, all_cases
from tests.support import ROOT
from tools.architectures import summary
from tools.generated_docs import fill_in, markdown_table
from vlmconv.conversion.cautions import OTHER_FILTER, OTHER_SIZE
from vlmconv.conversion.converter import PEER_ONLY
from vlmconv.declaration import Difference
from vlmconv.registry import built_in_models

HEADER = ("Family", "Encoder", "Projector type", "Compared with", "Error")


def measure() -> dict[tuple[str, str], list[float]]:
    """The errors of every full case in f16, by family and encoder."""
    errors = defaultdict(list)
    for case in (case for cases in all_cases().values() for case in cases if not case.variant):
        with tempfile.TemporaryDirectory() as folder:
            bench = Workbench(case, folder)
            if not bench.references:
                continue
            file = bench.file("f16")
            families = {encoder.modality: encoder.family for encoder in vlmconv.inspect(file).encoders}
            for check in bench.checks(file, case.inputs, defaults=case.defaults_match):
                family = families["audio" if check.modality == "audio" else "vision"]
                errors[family, check.modality].append(check.relative_error)
    return errors


def written_errors() -> dict[tuple[str, str], list[float]]:
    """The errors that the table has now."""
    row = r"^\| \[?([^|\]]+)[^|]* \| (?:`--only )?(\w+)`? \|.* \| (\d\.\de-\d\d) \|$"
    table = (ROOT / "docs/families.md").read_text("utf-8")
    return {(name, encoder): [float(error)] for name, encoder, error in re.findall(row, table, re.MULTILINE)}


def pages(error: Callable[[vlmconv.Family], str]) -> dict[str, str]:
    """The generated part of each page."""
    rows = [_row(family, error) for family in vlmconv.models()]
    return {
        "docs/families.md": f"{summary()}\n\n{markdown_table(HEADER, rows)}",
        "docs/differences.md": "\n\n".join(_differences()),
    }


def _row(family: vlmconv.Family, error: Callable[[vlmconv.Family], str]) -> tuple[str, ...]:
    return (
        f"[{family.name}](differences.md#{_anchor(family.name)})" if family.differences else family.name,
        f"`--only {family.encoder}`" if family.on_request else family.encoder,
        f"`{family.projector}`" + ("" if family.runs_in_llama_cpp else " (PyTorch only)"),
        family.reference,
        "none" if family.reference == PEER_ONLY else error(family),
    )


def _differences() -> Iterator[str]:
    sections = {model.name: model.differences for model in sorted(built_in_models(), key=lambda m: m.name.lower())}
    for name, differences in {"Any family": (OTHER_FILTER, OTHER_SIZE), **sections}.items():
        if differences:
            yield f"## {name}"
            yield "\n".join(map(_item, differences))


def _item(known: Difference) -> str:
    condition = f", if {known.only_if}" if known.only_if else ""
    text = re.sub(r"(?<!`)(<[^<>`]+>)(?!`)", r"`\1`", f"{known.explanation}. {known.advice}".strip())
    return f"- **{known.name}** ({known.affects.value}{condition}): {text}"


def _anchor(heading: str) -> str:
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--write", action="store_true", help="put them into the docs")
    parser.add_argument("--keep-errors", action="store_true", help="measure nothing, as after a change of wording")
    args = parser.parse_args()
    errors = written_errors() if args.keep_errors else measure()
    for page, text in pages(lambda family: f"{max(errors[family.name, family.encoder]):.1e}").items():
        print(text)
        if args.write:
            fill_in(page, "tools.families_table", text)


if __name__ == "__main__":
    main()
