"""Prints the table of families: the registry's facts, with each one's error measured on the tests' checkpoints.

python -m tools.families_table [--write]
"""

import argparse
import tempfile
from collections import defaultdict

import vlmconv
from tests.families.harness import Workbench, all_cases
from tools.generated_docs import fill_in, markdown_table

HEADER = ("Family", "Encoder", "Projector type", "Layouts", "Compared with", "Error", "Known differences of llama.cpp")


def measure() -> dict[tuple[str, str], list[float]]:
    """The errors of every full case in f16, by family and encoder."""
    errors = defaultdict(list)
    for case in (case for cases in all_cases().values() for case in cases if not case.variant):
        with tempfile.TemporaryDirectory() as folder:
            bench = Workbench(case, folder)
            file = bench.file("f16")
            families = {encoder.modality: encoder.family for encoder in vlmconv.inspect(file).encoders}
            for check in bench.checks(file, case.inputs, defaults=case.defaults_match):
                family = families["audio" if check.modality == "audio" else "vision"]
                errors[family, check.modality].append(check.relative_error)
    return errors


def row(family: vlmconv.Family, error: str) -> tuple[str, ...]:
    return (
        family.name,
        f"`--only {family.encoder}`" if family.on_request else family.encoder,
        f"`{family.projector}`" + ("" if family.runs_in_llama_cpp else " (PyTorch only)"),
        family.layouts,
        family.reference,
        error,
        "<br>".join(text.replace("`", "").replace("<", "&lt;") for text in family.differences),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--write", action="store_true", help="put it into docs/families.md")
    args = parser.parse_args()
    errors = measure()
    rows = [row(family, f"{max(errors[family.name, family.encoder]):.1e}") for family in vlmconv.models()]
    table = markdown_table(HEADER, rows)
    print(table)
    if args.write:
        fill_in("docs/families.md", "tools.families_table", table)


if __name__ == "__main__":
    main()
