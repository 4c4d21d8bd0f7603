"""Gives each family's generated checkpoint to vlmconv and to llama.cpp's converter, and runs both files in libmtmd.

    python -m tools.compare_converters --llama-cpp PATH/TO/llama.cpp [--write] [FAMILY ...]

This Python must have that converter's requirements.
"""

import argparse
import io
import logging
import multiprocessing
import os
import re
import runpy
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import vlmconv
from tools.generated_docs import fill_in, markdown_table
from vlmconv.text import printable, some

#: Below this, two tensors differ only by the type that they are stored in.
ROUNDING = 1e-3
THEIRS = "theirs.gguf"
STAGES = ("Converts", "Loads and runs", "Passes `verify`")


@dataclass(frozen=True)
class Outcome:
    #: How many of STAGES were passed.
    reached: int
    text: str


def run_peer(folder: Path, arguments: list[str]) -> str | None:
    """Runs in a process of its own. Returns why the converter failed, if it did."""
    sys.path[:0] = [str(folder), str(folder / "gguf-py")]
    sys.argv = ["convert_hf_to_gguf.py", *arguments]
    log = io.StringIO()
    logging.basicConfig(stream=log, level=logging.ERROR, format="%(message)s", force=True)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    try:
        runpy.run_path(str(folder / sys.argv[0]), run_name="__main__")
    except (Exception, SystemExit) as error:
        return log.getvalue() or f"{type(error).__name__}: {error}"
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
    if worst.tokens != worst.reference_tokens and not worst.compared_tokens:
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


def checkpoints(scratch: Path) -> dict[str, list[Any]]:
    """For each family that llama.cpp runs, the tests' checkpoints that need no flag: main cases and layouts first."""
    from tests.families.harness import Workbench, all_cases

    found: dict[str, list[Any]] = {}
    cases = [case for cases in all_cases().values() for case in cases if not case.options]
    for number, case in enumerate(sorted(cases, key=lambda case: case.variant)):
        writers = enumerate([case.write, *case.layouts.values()])
        benches = [Workbench(case, scratch / f"{number}-{layout}", write) for layout, write in writers]
        plan = vlmconv.plan(benches[0].source)
        if plan.runs_in_llama_cpp:
            found.setdefault(plan.family, []).extend(benches)
    return found


def compare(peer: Path, benches: list[Any]) -> tuple[Outcome, Outcome, str]:
    """Gives llama.cpp's converter its best chance: the first case that it takes, in the layout that suits it best."""
    best: tuple[Outcome, Any] | None = None
    for bench in benches:
        if best and best[0].reached and (best[0].reached == len(STAGES) or bench.case is not best[1].case):
            break
        if failure := peer_file(peer, bench.source, bench.folder / THEIRS):
            reason = printable(failure.replace(str(bench.folder), "").split("\n")[0][:90])
            result = Outcome(0, f"fails: `{reason}`")
        else:
            result = outcome(bench, bench.folder / THEIRS)
        if best is None or result.reached > best[0].reached:
            best = result, bench
    assert best is not None
    theirs, bench = best
    ours = bench.file("f16")
    return outcome(bench, ours), theirs, differences(ours, bench.folder / THEIRS) if theirs.reached else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder that holds convert_hf_to_gguf.py")
    parser.add_argument("--write", action="store_true", help="put the tables into docs/comparison.md and README.md")
    parser.add_argument("families", metavar="FAMILY", nargs="*", help="as `vlmconv models` names them (default: all)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        found = checkpoints(Path(scratch))
        names = args.families or sorted(found, key=str.lower)
        results = [compare(args.llama_cpp.resolve(), found[name]) for name in names]
    rows = [(name, ours.text, theirs.text, text) for name, (ours, theirs, text) in zip(names, results, strict=True)]
    table = markdown_table(("Family", "vlmconv", "llama.cpp's converter", "Differences between the files"), rows)
    totals = [
        (stage, *(str(sum(result.reached > at for result in side)) for side in list(zip(*results, strict=True))[:2]))
        for at, stage in enumerate(STAGES)
    ]
    summary = markdown_table((f"Of {len(names)} families", "vlmconv", "convert_hf_to_gguf.py"), totals)
    print(table, summary, sep="\n\n")
    if args.write:
        fill_in("docs/comparison.md", "tools.compare_converters", table)
        fill_in("README.md", "tools.compare_converters", summary)


if __name__ == "__main__":
    main()
