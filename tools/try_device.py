"""Runs each family's generated checkpoint, as its default and its q4_k_m file, on one device of a llama.cpp build.

    python -m tools.try_device --llama-cpp DIR --device Vulkan0 [--without FAMILY] [FAMILY ...]

Each figure is the relative error of the device's embeddings against the same build's on the CPU, for a generated image
or audio: with flash attention, and then without. The exit status is 1 if the device fails where the CPU does not.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import vlmconv
from testkit.harness import Workbench, all_cases
from tools.generated_docs import markdown_table
from vlmconv.core.tensor import Floats
from vlmconv.runtime.libmtmd import Mtmd
from vlmconv.runtime.media import Image, Sound
from vlmconv.verification.metrics import relative_error

OUTTYPES = ("auto", "q4_k_m")
IMAGE = Image.generate(168, 112)
#: For families that would enlarge it. Software Vulkan takes minutes for a norm over thousands of patches.
IMAGE_TOKENS = (4, 24)
#: More than F16 arithmetic explains.
WRONG = 0.1


def checkpoints(scratch: Path) -> Iterator[tuple[str, str, str, Any]]:
    """The tests' first case of each family and set of options that llama.cpp runs: family, title, encoder, bench."""
    titles = set()
    for number, case in enumerate(case for cases in all_cases().values() for case in cases if not case.variant):
        bench = Workbench(case, scratch / str(number))
        plan = vlmconv.plan(bench.source, **case.options)
        switches = [f"`--{name.replace('_', '-')}`" for name, value in case.options.items() if value is True]
        for modality in plan.projectors if plan.runs_in_llama_cpp else ():
            title = " ".join([plan.family, *switches]) + (" (audio)" if modality == "audio" else "")
            if title not in titles:
                titles.add(title)
                yield plan.family, title, modality, bench


def rows(file: Path, modality: str, **options: Any) -> Floats | None:
    """None if the runtime fails."""
    try:
        with Mtmd(file, image_tokens=IMAGE_TOKENS, **options) as runtime:
            return runtime.encode(Sound.generate(3, runtime.sample_rate) if modality == "audio" else IMAGE).rows
    except vlmconv.RunError as error:
        print(error, file=sys.stderr)
        return None


def outcome(file: Path, modality: str, llama_cpp: Path | None, device: str) -> str | None:
    """A cell of the table, bold where the device fails; None if the build fails even on the CPU."""
    if (expected := rows(file, modality, llama_cpp=llama_cpp)) is None:
        return None
    figures = []
    for flash_attention in (True, False):
        actual = rows(file, modality, llama_cpp=llama_cpp, device=device, flash_attention=flash_attention)
        if actual is None:
            figures.append("**fails**")
        else:
            error = relative_error(actual, expected)
            figures.append(f"{error:.0e}" if error < WRONG else f"**{error:.2g}**")
    return " / ".join(figures)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", type=Path, help="as for `vlmconv verify` (default: llama-cpp-python's build)")
    parser.add_argument("--device", required=True, help="as `llama-server --list-devices` names it")
    parser.add_argument("--without", metavar="FAMILY", action="append", default=[], help="leave one out; it repeats")
    parser.add_argument("families", metavar="FAMILY", nargs="*", help="as `vlmconv models` names them (default: all)")
    args = parser.parse_args()
    table, unrun = [], []
    with tempfile.TemporaryDirectory() as scratch:
        for family, title, modality, bench in checkpoints(Path(scratch)):
            if family in args.without or (args.families and family not in args.families):
                continue
            cells = [outcome(bench.file(outtype), modality, args.llama_cpp, args.device) for outtype in OUTTYPES]
            print(title, *cells, sep="\t", file=sys.stderr, flush=True)
            if any(cells):
                table.append([title, *(cell or "fails on the CPU too" for cell in cells)])
            else:
                unrun.append(title)
    text = markdown_table(("Family", "Default type", "q4_k_m"), sorted(table, key=lambda row: row[0].lower()))
    if unrun:
        text += f"\n\nThis build does not run these even on the CPU: {', '.join(sorted(unrun, key=str.lower))}."
    print(text)
    return int("**" in text)


if __name__ == "__main__":
    sys.exit(main())
