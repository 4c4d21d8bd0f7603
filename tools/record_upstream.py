"""Records what llama.cpp's converter makes of the tests' checkpoints, for the families that have no reference.

    python -m tools.record_upstream --llama-cpp PATH/TO/llama.cpp [CASE ...]

This Python must have that converter's requirements. It prints how vlmconv's file differs from each recorded one.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from tools.compare_converters import THEIRS, upstream_file
from vlmconv.verification.metrics import relative_error


def record(upstream: Path, case: Any, folder: Path) -> str:
    from testkit.harness import Workbench
    from testkit.harness.upstream import describe, rows_of, unequal

    bench = Workbench(case, folder)
    if failure := upstream_file(upstream, bench.source, folder / THEIRS):
        raise SystemExit(f"{case.name}: llama.cpp's converter failed: {failure}")
    theirs = describe(folder / THEIRS, case.compared)
    case.record.write_text(_one_entry_a_line(theirs))
    actual, expected = (rows_of(file, case.compared) for file in (bench.file("f16"), folder / THEIRS))
    errors = ", ".join(f"{media} {relative_error(actual[media], rows):.1e}" for media, rows in expected.items())
    names = sorted(unequal(describe(bench.file("f32"), ()), theirs))
    return f"{case.name}: errors of the rows in f16: {errors}. Differences: {', '.join(names) or 'none'}"


def _one_entry_a_line(sections: dict[str, dict[str, Any]]) -> str:
    def lines(entries: dict[str, Any]) -> str:
        return ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(entries.items()))

    return "{" + ",\n".join(f'"{title}": {{\n{lines(entries)}\n}}' for title, entries in sections.items()) + "}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder that holds convert_hf_to_gguf.py")
    parser.add_argument("cases", metavar="CASE", nargs="*", help="the name of an UpstreamCase (default: all)")
    args = parser.parse_args()
    from testkit.harness import UpstreamCase, all_cases

    known = {case.name: case for cases in all_cases().values() for case in cases if isinstance(case, UpstreamCase)}
    if unknown := set(args.cases) - known.keys():
        parser.error(f"no such case: {', '.join(sorted(unknown))}; there are {', '.join(known)}")
    for name in args.cases or known:
        with tempfile.TemporaryDirectory() as folder:
            print(record(args.llama_cpp.resolve(), known[name], Path(folder)))


if __name__ == "__main__":
    main()
