"""Times vlmconv beside llama.cpp's tools, a plain copy or an earlier vlmconv, as whole processes that take turns.

    python -m tools.benchmark --llama-cpp PATH/TO/llama.cpp --baseline PATH/TO/OTHER/CHECKOUT [ROW ...]

A ROW is a pattern such as 'quantize/*/q4_k'; --list names them all. All rows need about 12 GB of disk, GNU time and cp,
the `dev` extra, and the requirements of llama.cpp's converter.
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download

from testkit.synthetic import Synthetic
from tools import llama_quantize

ROOT = Path(__file__).parent.parent
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GENERATED = {
    "3gb": Synthetic(width=2560, heads=20, ffn=10240, blocks=19, image_size=448, text_width=2048),
    # The sizes of SigLIP so400m at 224 pixels.
    "400m": Synthetic(width=1152, heads=16, ffn=4304, blocks=27, image_size=224, text_width=896),
}
#: Our choices of type, and llama.cpp's beside them. `--max-size` gets the size of our own q4_k_m.
SMALL_TYPES = {"q4_k": "Q4_K_S", "q5_k": "Q5_K_S", "q6_k": "Q6_K", "max-size": "Q4_K_M"}


class Command(NamedTuple):
    label: str
    words: Sequence[object]
    #: `python -m vlmconv` takes the package that is in this folder.
    folder: Path = ROOT
    status: int = 0


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mib: float


def ours(*arguments: object, label: str = "vlmconv") -> Command:
    return Command(label, [sys.executable, "-m", "vlmconv", *arguments])


def take_turns(row: str, sides: Mapping[str, Callable[[], Cost]], runs: int) -> None:
    """Print a line for each side. They take turns, so that a slow spell of the machine hits all."""
    columns = list(zip(*[[measure() for measure in sides.values()] for _ in range(runs)], strict=True))
    medians = [Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in columns]
    for label, costs, median in zip(sides, columns, medians, strict=True):
        print(
            f"| {row} | {label} | {median.seconds:.2f} s | {min(costs).seconds:.2f} to {max(costs).seconds:.2f} | "
            f"{median.seconds / medians[0].seconds:.2f} | {median.cpu_seconds:.2f} s | "
            f"{max(cost.peak_mib for cost in costs):.0f} MiB |",
            flush=True,
        )


class Rows:
    """Each row gives the commands to compare, ours first. Their inputs are made when first needed."""

    def __init__(self, scratch: Path, llama_cpp: Path | None, baseline: Path | None) -> None:
        self.scratch, self.llama_cpp, self.baseline = scratch, llama_cpp, baseline
        self.output = scratch / "output.gguf"

    def all(self) -> dict[str, Callable[[], list[Command]]]:
        rows: dict[str, Callable[[], list[Command]]] = {"convert/smolvlm/f16": partial(self.convert, "smolvlm", "f16")}
        rows |= {f"convert/3gb/{each}": partial(self.convert, "3gb", each) for each in ("bf16", "f16", "q8_0")}
        for model in ("smolvlm", "3gb"):
            rows |= {f"quantize/{model}/{each}": partial(self.quantize, model, each) for each in SMALL_TYPES}
        rows |= {"diff/3gb": self.diff, "verify/smolvlm": self.verify}
        return rows | {f"calibrate/{model}": partial(self.calibrate, model) for model in ("smolvlm", "400m")}

    def convert(self, model: str, outtype: str) -> list[Command]:
        flags = [self.source(model), "--mmproj", "--outtype", outtype, "--outfile", self.output]
        commands = [ours("convert", *flags), self.copy(model)]
        if self.llama_cpp:
            commands.append(Command("llama.cpp", [sys.executable, self.llama_cpp / "convert_hf_to_gguf.py", *flags]))
        return commands

    def quantize(self, model: str, choice: str) -> list[Command]:
        f16 = self.file(model, "f16")
        flags = ["--outtype", choice]
        if choice == "max-size":
            import vlmconv

            flags = ["--max-size", str(vlmconv.quantize(f16, outtype="q4_k_m", dry_run=True).plan.size)]
        upstream = llama_quantize.command(f16, self.output, SMALL_TYPES[choice])
        return [ours("quantize", f16, *flags, "--outfile", self.output), Command("llama.cpp", upstream)]

    def diff(self) -> list[Command]:
        """Of two q8_0 files in which every matrix differs, as one was rounded to q4_0 on the way."""
        other = self.made("other.gguf", "quantize", self.file("3gb", "q4_0"))
        converting = ours("convert", self.source("3gb"), "--outtype", "q8_0", "--outfile", self.output, label="convert")
        return [ours("diff", self.file("3gb", "q8_0"), other)._replace(status=1), converting]

    def verify(self) -> list[Command]:
        return self.beside_baseline(ours("convert", self.source("smolvlm"), "--verify", "--outfile", self.output))

    def calibrate(self, model: str) -> list[Command]:
        from tools.benchmark_images import write_calibration_images

        images = write_calibration_images(self.scratch / "images")
        flags = ["--outtype", "q4_k_m", "--calibrate", images, "--outfile", self.output, "--save-calibration"]
        return [
            command._replace(words=[*command.words, self.scratch / f"{model}-{command.label}.calibration"])
            for command in self.beside_baseline(ours("convert", self.source(model), *flags))
        ]

    def beside_baseline(self, command: Command) -> list[Command]:
        return [command, command._replace(label="baseline", folder=self.baseline)] if self.baseline else [command]

    def copy(self, model: str) -> Command:
        return Command("cp", ["cp", "--reflink=never", self.source(model) / "model.safetensors", self.output])

    def source(self, model: str) -> Path:
        if model not in GENERATED:
            return Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
        folder = self.scratch / model
        return folder if folder.exists() else GENERATED[model].write(folder)

    def file(self, model: str, outtype: str) -> Path:
        return self.made(f"{model}-{outtype}.gguf", "convert", self.source(model), "--outtype", outtype)

    def made(self, name: str, *arguments: object) -> Path:
        if not (path := self.scratch / name).exists():
            self.measure(ours(*arguments, "--outfile", path))
        return path

    def measure(self, command: Command) -> Cost:
        """The disk is idle at the start, and the output is new."""
        os.sync()
        # A child's own peak starts at that of its parent, so a small program must be the one to start it.
        usage = self.scratch / "usage"
        words = ["/usr/bin/time", "--quiet", "-f", "%U %S %M", "-o", str(usage), *map(str, command.words)]
        start = time.perf_counter()
        done = subprocess.run(words, capture_output=True, text=True, errors="replace", cwd=command.folder)
        seconds = time.perf_counter() - start
        self.output.unlink(missing_ok=True)
        if done.returncode != command.status:
            sys.exit(f"{' '.join(words)} ended with status {done.returncode}:\n{done.stderr[-2000:]}")
        user, system, peak = map(float, usage.read_text().split())
        return Cost(seconds, user + system, peak / 1024)

    def compare(self, name: str, runs: int) -> None:
        commands, model = self.all()[name](), name.split("/")[1]

        def primed(command: Command) -> Cost:
            # A virtual machine hands idle memory back to its host, and whoever writes next pays to get it again.
            self.measure(self.copy(model))
            return self.measure(command)

        take_turns(name, {command.label: partial(primed, command) for command in commands}, runs)


def main() -> None:
    def folder(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", default=["*"], help="default: all")
    parser.add_argument("--list", action="store_true", help="name the rows, and run none")
    parser.add_argument("--llama-cpp", type=folder, help="the folder that holds convert_hf_to_gguf.py, for convert/*")
    parser.add_argument(
        "--baseline", type=folder, help="another checkout, built in place, for verify/* and calibrate/*"
    )
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--scratch", type=folder, help="where to write, and to keep the inputs for another run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        rows = Rows(args.scratch or Path(temporary), args.llama_cpp, args.baseline)
        chosen = [name for name in rows.all() if any(fnmatch(name, pattern) for pattern in args.rows)]
        if args.list or not chosen:
            parser.exit(0 if args.list else 2, "\n".join(rows.all()) + "\n")
        rows.scratch.mkdir(parents=True, exist_ok=True)
        for root in filter(None, (ROOT, args.baseline, args.llama_cpp)):
            for package in filter(Path.is_dir, (root / "vlmconv", root / "conversion", root / "gguf-py")):
                compileall.compile_dir(package, quiet=2)  # As pip does on installing.
        print("| Row | Command | Time | Range | Times the first | CPU time | Peak |\n" + "|---" * 7 + "|")
        for name in chosen:
            rows.compare(name, args.runs)


if __name__ == "__main__":
    main()
