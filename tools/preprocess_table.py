"""Measures what `preprocess` and `serve` reach for each vision family that has a reference.

python -m tools.preprocess_table [--write]

Each family's small generated checkpoint gets the six images of its test. libmtmd reads the results, and its embeddings
are compared with those of the unaltered model for the originals, over all tokens in their order.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tools.compare_converters import cases_by_family
from tools.comparison_tables import error_text
from tools.generated_docs import fill_in, markdown_table
from tools.photographs import Error, error_of, worst


def measured(bench: Any) -> Iterator[tuple[list[str], Error]]:
    """For each image, the names of what remains, and the error."""
    from testkit.harness.preprocessed import preprocessed
    from vlmconv.verification.resizing import width_first

    reference = bench.references["vision"]
    for original, image, _, encode in preprocessed(bench, np.random.default_rng(0)):
        with width_first():
            expected = reference.embed(reference.preprocess(original))
        yield [left.name for left in image.remains], error_of(encode().rows, reference, expected, bench.file("f16"))


def table(results: dict[str, list[tuple[list[str], Error]]]) -> str:
    """The families for which every image is exact share the first line."""
    exact: dict[str, list[Error]] = defaultdict(list)
    lines = []
    for family, images in sorted(results.items(), key=lambda item: item[0].lower()):
        right, others = ([error for names, error in images if bool(names) == left] for left in (False, True))
        if not others:
            exact[family] = right
            continue
        names = ", ".join(dict.fromkeys(name for names, _ in images for name in names))
        count = f"{len(right)} of {len(images)}" + (f"; {error_text(worst(right))}" if right else "")
        lines.append((family, count, names, error_text(worst(others))))
    first = ", ".join(exact), f"all; {error_text(worst([*map(worst, exact.values())]))}", "", ""
    header = (f"Family ({len(results)})", "Images called exact; their worst error", "What remains", "Its worst error")
    return markdown_table(header, [first, *lines])


def main() -> None:
    from testkit.harness import Workbench

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--write", action="store_true", help="put the table into docs/families.md")
    args, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        for family, cases in cases_by_family(Path(scratch)).items():
            benches = (Workbench(case, tempfile.mkdtemp(dir=scratch)) for case in cases)
            if bench := next((bench for bench in benches if "vision" in bench.references), None):
                results[family] = list(measured(bench))
    print(text := table(results))
    if args.write:
        fill_in("docs/families.md", "tools.preprocess_table", text)


if __name__ == "__main__":
    main()
