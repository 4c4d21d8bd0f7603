"""Gives each family's generated checkpoint to vlmconv and to llama.cpp's converter, and runs both files in libmtmd.

    python -m tools.compare_converters --llama-cpp PATH/TO/llama.cpp [--write] [CASE ...]

This Python must have that converter's requirements.
"""

import argparse
import logging
import multiprocessing
import os
import re
import runpy
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import vlmconv
from tools.generated_docs import fill_in, markdown_table
from vlmconv.text import printable, some

#: Below this, two tensors differ only by the type that they are stored in.
ROUNDING = 1e-3
STAGES = ("Converts", "Loads and runs", "Matches the original model")


@dataclass(frozen=True)
class Outcome:
    #: How many of STAGES were passed.
    reached: int
    text: str


def run_peer(folder: Path, arguments: list[str]) -> str | None:
    """Runs in a process of its own. Returns why the converter failed, if it did."""
    sys.path[:0] = [str(folder), str(folder / "gguf-py")]
    sys.argv = ["convert_hf_to_gguf.py", *arguments]
    failures: list[str] = []
    handler = logging.Handler(logging.ERROR)
    handler.addFilter(lambda record: bool(failures.append(record.getMessage())))  # type: ignore[func-returns-value]
    logging.getLogger().addHandler(handler)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    try:
        runpy.run_path(str(folder / sys.argv[0]), run_name="__main__")
    except (Exception, SystemExit) as error:
        return failures[-1] if failures else f"{type(error).__name__}: {error}"
    return None


def peer_file(peer: Path, source: Path, output: Path) -> str | None:
    # Forking from a server that has imported torch saves seconds on every case.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "transformers.models.auto.configuration_auto"])
    arguments = [str(source), "--mmproj", "--outtype", "f16", "--outfile", str(output)]
    arguments += ["--mistral-format"] if (source / "params.json").exists() else []
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(run_peer, peer, arguments).result()


def outcome(bench: Any, file: Path) -> Outcome:
    try:
        checks = bench.checks(file, bench.case.inputs, defaults=bench.case.defaults_match)
    except vlmconv.VlmconvError:
        return Outcome(1, "does not load")
    if len({check.modality for check in checks}) < len(vlmconv.inspect(bench.file("f16")).encoders):
        return Outcome(1, "lacks an encoder")
    worst = max(checks, key=lambda check: (not check.passed, check.relative_error or 0))
    if worst.passed:
        return Outcome(3, f"{worst.relative_error:.1e}")
    if worst.tokens != worst.reference_tokens and worst.compared_tokens in (0, None):
        return Outcome(2, f"wrong: {worst.tokens} tokens for {worst.reference_tokens}")
    return Outcome(2, f"wrong: {worst.relative_error:.1e}")


def differences(ours: Path, theirs: Path) -> str:
    found = vlmconv.diff(ours, theirs)
    keys = [key for key in found.keys if key.key.startswith("clip.")]
    changed = [t.name for t in found.tensors if t.relative_error is None or t.relative_error > ROUNDING]
    groups = {
        "only ours": [*(key.key for key in keys if key.type_b is None), *found.only_in_a],
        "only theirs": [*(key.key for key in keys if key.type_a is None), *found.only_in_b],
        "other values": [*(key.key for key in keys if key.type_a and key.type_b), *changed],
    }
    return "; ".join(f"{label}: {_brief(names)}" for label, names in groups.items() if names) or "none"


def _brief(names: list[str]) -> str:
    return some(dict.fromkeys(f"`{re.sub(r'blk[.][0-9]+', 'blk.N', name).removeprefix('clip.')}`" for name in names), 6)


def compare(peer: Path, chosen: list[str]) -> Iterator[tuple[str, Outcome, Outcome, str]]:
    from tests.families.harness import Workbench, all_cases

    for case in (case for cases in all_cases().values() for case in cases):
        if case.name not in chosen if chosen else case.variant or case.options:
            continue
        with tempfile.TemporaryDirectory() as folder:
            bench, theirs = Workbench(case, folder), Path(folder, "theirs.gguf")
            if not vlmconv.plan(bench.source, **case.options).runs_in_llama_cpp:
                continue
            ours = bench.file("f16")
            if failure := peer_file(peer, bench.source, theirs):
                reason = printable(failure.replace(folder, "").split("\n")[0][:90])
                yield case.name, outcome(bench, ours), Outcome(0, f"fails: `{reason}`"), ""
            else:
                yield case.name, outcome(bench, ours), outcome(bench, theirs), differences(ours, theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder that holds convert_hf_to_gguf.py")
    parser.add_argument("--write", action="store_true", help="put the tables into docs/comparison.md and README.md")
    parser.add_argument("cases", metavar="CASE", nargs="*", help="names of test cases (default: each full one)")
    args = parser.parse_args()
    results = list(compare(args.llama_cpp.resolve(), args.cases))
    rows = [(name, ours.text, theirs.text, differing) for name, ours, theirs, differing in results]
    table = markdown_table(("Checkpoint", "vlmconv", "llama.cpp's converter", "Differences between the files"), rows)
    totals = [
        (
            stage,
            str(sum(ours.reached > at for _, ours, _, _ in results)),
            str(sum(t.reached > at for _, _, t, _ in results)),
        )
        for at, stage in enumerate(STAGES)
    ]
    summary = markdown_table((f"Of {len(results)} generated checkpoints", "vlmconv", "llama.cpp's converter"), totals)
    print(table, summary, sep="\n\n")
    if args.write:
        fill_in("docs/comparison.md", "tools.compare_converters", table)
        fill_in("README.md", "tools.compare_converters", summary)


if __name__ == "__main__":
    main()
