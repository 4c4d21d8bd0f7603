"""Times vlmconv, llama.cpp's converter and a plain copy as whole processes, and measures their peak memory.

    python -m tools.benchmark --llama-cpp PATH/TO/llama.cpp

It needs about 7 GB of disk, GNU time and cp, and this Python must have that converter's requirements.
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from huggingface_hub import snapshot_download

import vlmconv
from tools.synthetic import Synthetic

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMALL = Synthetic(width=1024, heads=16, ffn=4096, blocks=12, image_size=448, text_width=896)
LARGE = Synthetic(width=2560, heads=20, ffn=10240, blocks=19, image_size=448, text_width=2048)

Input = tuple[str, Path, tuple[str, ...]]


def measure(command: list[str], output: Path) -> tuple[float, float]:
    """Seconds and peak resident MiB. The disk is idle at the start, and the output is new."""
    output.unlink(missing_ok=True)
    os.sync()
    # A child's own peak starts at that of its parent, so a small program must be the one to start it.
    peak = output.with_suffix(".peak")
    start = time.perf_counter()
    done = subprocess.run(["/usr/bin/time", "-f", "%M", "-o", str(peak), *command], capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    output.unlink()
    return seconds, int(peak.read_text()) / 1024


def compare(source: Path, outtype: str, peer: Path, output: Path, runs: int) -> str:
    flags = [str(source), "--mmproj", "--outtype", outtype, "--outfile", str(output)]
    commands = [
        [sys.executable, "-m", "vlmconv", "convert", *flags],
        [sys.executable, str(peer / "convert_hf_to_gguf.py"), *flags],
        ["cp", "--reflink=never", str(source / "model.safetensors"), str(output)],
    ]

    def primed(command: list[str]) -> tuple[float, float]:
        # A virtual machine hands idle memory back to its host, and whoever writes next pays to get it again.
        measure(commands[-1], output)
        return measure(command, output)

    # They take turns, so that a slow spell of the machine hits all three. The first round only warms the caches.
    rounds = [[primed(command) for command in commands] for _ in range(runs + 1)][1:]
    ours, theirs, copy = (statistics.median(seconds for seconds, _ in column) for column in zip(*rounds, strict=True))
    our_peak, their_peak, _ = (max(peak for _, peak in column) for column in zip(*rounds, strict=True))
    return (
        f"{ours:.2f} s | {theirs:.2f} s | {copy:.2f} s | {theirs / ours:.1f}x | {ours / copy:.2f}x | "
        f"{our_peak:.0f} MiB | {their_peak:.0f} MiB"
    )


def inputs(scratch: Path, chosen: list[str]) -> Iterator[Input]:
    makers: dict[str, Callable[[], Input]] = {
        "smolvlm": lambda: (
            "SmolVLM-256M",
            Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.txt", "model.safetensors"])),
            ("f16",),
        ),
        "small": lambda: ("generated InternVL", SMALL.write(scratch / "small"), ("f16", "q8_0")),
        "large": lambda: ("generated InternVL", LARGE.write(scratch / "large"), ("f16", "q8_0")),
    }
    return (makers[name]() for name in chosen or makers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder that holds convert_hf_to_gguf.py")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--input", action="append", choices=("smolvlm", "small", "large"), help="default: all")
    parser.add_argument("--scratch", type=Path, help="where to write (default: the temporary folder)")
    args = parser.parse_args()
    for package in (Path(vlmconv.__file__).parent, args.llama_cpp / "conversion", args.llama_cpp / "gguf-py"):
        compileall.compile_dir(package, quiet=2)  # As pip does on installing.
    print("| Input | Type | vlmconv | llama.cpp | cp | Speed-up | Of a copy | Our peak | Its peak |")
    print("|---" * 9 + "|")
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        for name, source, outtypes in inputs(Path(scratch), args.input):
            size = (source / "model.safetensors").stat().st_size / 1e9
            for outtype in outtypes:
                figures = compare(source, outtype, args.llama_cpp, Path(scratch, "mmproj.gguf"), args.runs)
                print(f"| {name}, {size:.1f} GB | {outtype} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
