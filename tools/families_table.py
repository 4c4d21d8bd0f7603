"""Prints the tables of families and of their known differences, with each error measured on the tests' checkpoints.

python -m tools.families_table [--write] [--keep-errors]
"""

import argparse
import math
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import vlmconv
from testkit.harness import Case, Workbench, all_cases
from testkit.support import ROOT
from tools.architectures import summary
from tools.generated_docs import fill_in, markdown_table
from vlmconv.conversion.converter import CONVERTER_ONLY
from vlmconv.conversion.warnings import OTHER_FILTER, OTHER_SIZE
from vlmconv.core.declaration import Difference
from vlmconv.core.registry import built_in_models

HEADER = ("Family", "Encoder", "Projector type", "Compared with", "Error", "Without known differences")

#: The last three cells of each row, by family and encoder.
Cells = Mapping[tuple[str, str], Sequence[str]]


def measure() -> Cells:
    """Every full case in f16 that is converted for today's llama.cpp."""
    generated, compared = defaultdict(list), defaultdict(list)
    for case in (case for cases in all_cases().values() for case in cases if _is_default(case)):
        with tempfile.TemporaryDirectory() as folder:
            bench = Workbench(case, folder)
            if not bench.references:
                continue
            file = bench.file("f16")
            families = {encoder.modality: encoder.family for encoder in vlmconv.inspect(file).encoders}
            checks = bench.checks(file, case.inputs)
            for index, check in enumerate(checks):
                key = families["audio" if check.modality == "audio" else "vision"], check.modality
                if is_generated := index < len(checks) - len(case.inputs):
                    generated[key].append(check)
                if case.defaults_match or not is_generated:
                    compared[key].append(check.delivery.residual_error)
    return {key: _cells(checks, compared[key]) for key, checks in generated.items()}


def _is_default(case: Case) -> bool:
    return not case.variant and "runtime" not in case.options and False not in case.options.values()


def _cells(checks: Sequence[vlmconv.EncoderCheck], residuals: Sequence[float]) -> tuple[str, str, str]:
    def error(check: vlmconv.EncoderCheck) -> float:
        figures = check.delivery.relative_error, check.delivery.paired_error, math.inf
        return next(figure for figure in figures if figure is not None)

    worst = max(checks, key=lambda check: (check.status != "pass", error(check)))
    figure = f"{error(worst):.1e}" if math.isfinite(error(worst)) else "no tokens pair"
    if worst.delivery.tokens != worst.delivery.model_tokens:
        figure += f" where paired; {worst.delivery.tokens} tokens for {worst.delivery.model_tokens}"
    if causes := ", ".join(worst.delivery.causes):
        figure = f"{figure} ({causes})" if worst.status == "pass" else f"**{figure}** ({causes})"
    names = dict.fromkeys(check.reference.removeprefix("transformers' ") for check in checks)
    return "; ".join(names), figure, f"{max(residuals):.1e}" if causes and residuals else "the same"


def written_cells() -> Cells:
    """Those that the table has now."""
    lines = (ROOT / "docs/families.md").read_text("utf-8").splitlines()
    rows = (line[2:-2].split(" | ") for line in lines if line.startswith("| "))
    return {
        (re.sub(r"^\[(.*)\]\(.*", r"\1", row[0]), row[1].strip("`").removeprefix("--only ")): row[3:]
        for row in rows
        if len(row) == len(HEADER)
    }


def pages(cells: Cells) -> dict[str, str]:
    """The generated part of each page."""
    rows = [_row(family, cells) for family in vlmconv.models()]
    return {
        "docs/families.md": f"{summary()}\n\n{markdown_table(HEADER, rows)}",
        "docs/differences.md": "\n\n".join(_differences()),
    }


def _row(family: vlmconv.Family, cells: Cells) -> tuple[str, ...]:
    return (
        f"[{family.name}](differences.md#{_anchor(family.name)})" if family.differences else family.name,
        f"`--only {family.encoder}`" if family.on_request else family.encoder,
        f"`{family.projector}`" + ("" if family.runs_in_llama_cpp else " (PyTorch only)"),
        *(
            (CONVERTER_ONLY, "none", "none")
            if family.reference == CONVERTER_ONLY
            else cells[family.name, family.encoder]
        ),
    )


def _differences() -> Iterator[str]:
    sections = {model.name: model.differences for model in sorted(built_in_models(), key=lambda m: m.name.lower())}
    first_in: dict[Difference, str] = {}
    for name, differences in {"Any family": (OTHER_FILTER, OTHER_SIZE), **sections}.items():
        if differences:
            yield f"## {name}"
            yield "\n".join(
                _item(known)
                if (first := first_in.setdefault(known, name)) == name
                else f"- **{known.name}**: as for [{first}](#{_anchor(first)})."
                for known in differences
            )


def _item(known: Difference) -> str:
    condition = f", if {known.only_if}" if known.only_if else ""
    place = f" (`{known.source.removeprefix('tools/mtmd/')}`)" if known.source else ""
    severe = f"Severe: {known.severe}." if known.severe else ""
    cure = "Cure: `vlmconv preprocess`." if known.preprocess else ""
    sentences = " ".join(filter(None, (f"{known.explanation}{place}.", severe, known.cure, cure)))
    text = re.sub(r"(?<!`)(<[^<>`]+>)(?!`)", r"`\1`", sentences)
    return f"- **{known.name}** ({known.affects.value}{condition}): {text}"


def _anchor(heading: str) -> str:
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--write", action="store_true", help="put them into the docs")
    parser.add_argument("--keep-errors", action="store_true", help="measure nothing, as after a change of wording")
    args = parser.parse_args()
    for page, text in pages(written_cells() if args.keep_errors else measure()).items():
        print(text)
        if args.write:
            fill_in(page, "tools.families_table", text)


if __name__ == "__main__":
    main()
