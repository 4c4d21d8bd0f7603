"""Error against size for two trained towers: vlmconv's files and those of llama.cpp's quantizer.

    python -m tools.benchmark_quality --work DIR

Every file runs in libmtmd on the CPU, and is compared with transformers in float32 on images that calibration never
saw. Needs the `dev` extra. What DIR already holds is used again, so give each tower a folder of its own.
"""

import argparse
import json
import subprocess
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

from tools import llama_quantize
from tools.benchmark import SMOLVLM
from tools.benchmark_images import held_out_images, tuning_images, write_calibration_images
from vlmconv.api.convert import convert
from vlmconv.api.quantize import quantize
from vlmconv.core.tensor import Floats
from vlmconv.pipeline.opening import open_source
from vlmconv.runtime.libmtmd import Mtmd
from vlmconv.runtime.media import Image
from vlmconv.verification.references import find_references

SIGLIP = "siglip-in-llava"
UPSTREAM, PLAIN, CALIBRATED = "llama.cpp", "vlmconv", "vlmconv, calibrated"
PEER_TYPES = ("Q4_0", "Q4_K_S", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")
_PER_TILE = ("pixel_values", "pixel_attention_mask")


class View(NamedTuple):
    name: str
    image: Image
    tile: int


class Row(NamedTuple):
    tool: str
    choice: str
    size: int
    #: Per view.
    errors: list[float]

    @property
    def error(self) -> float:
        return float(np.mean(self.errors))

    def ratio(self, other: "Row") -> str:
        """Of the two errors, with the standard error of their difference over the views."""
        spread = np.subtract(self.errors, other.errors).std(ddof=1) / len(self.errors) ** 0.5
        return f"{self.error / other.error:.2f} +- {spread / other.error:.2f}"


class Benchmark:
    def __init__(self, tower: str, work: Path, tuning: bool) -> None:
        self.tower, self.work, self.tuning = tower, work, tuning
        self.results = work / ("tuning" if tuning else "held out")
        self.results.mkdir(parents=True, exist_ok=True)

    @cached_property
    def source(self) -> str | Path:
        if self.tower != SIGLIP:
            return SMOLVLM
        if not (folder := self.work / "source").exists():
            from testkit.tower_swaps import TOWER_SWAPS

            TOWER_SWAPS[SIGLIP](folder)
        return folder

    @cached_property
    def views(self) -> list[View]:
        """For tuning, the overview, which comes last, and every third tile. Else the overview or a tile, in turn."""
        views = []
        with Mtmd(self.f16) as runtime:
            for index, (name, picture) in enumerate((tuning_images() if self.tuning else held_out_images()).items()):
                if self.tower == SIGLIP:  # llama.cpp would pad where the model stretches.
                    picture = picture.resize((224, 224), PIL.Image.Resampling.BICUBIC)
                image = Image(np.asarray(picture.convert("RGB")))
                tiles = range(sum(isinstance(part, int) for part in runtime.layout(image)))
                chosen = tiles[::-3] if self.tuning else [tiles[len(tiles) // 3 if index % 2 else -1]]
                views += [View(name, image, tile) for tile in chosen]
        return views

    @cached_property
    def f16(self) -> Path:
        return convert(self.source, self.work / "f16.gguf", outtype="f16").path

    @cached_property
    def expected(self) -> Floats:
        path = self.results / "expected.npy"
        if not path.exists():
            reference, rows = find_references(open_source(self.source, {}))["vision"], []
            for _, image, tile in self.views:
                inputs = reference.preprocess(image)
                if self.tower != SIGLIP:
                    inputs = {key: inputs[key][:, [tile]] for key in _PER_TILE}
                rows.append(reference.embed(inputs))
            np.save(path, np.stack(rows))
        return np.asarray(np.load(path))

    @cached_property
    def calibration(self) -> Path:
        path = self.work / "calibration.safetensors"
        if not path.exists():
            images = write_calibration_images(self.work / "images")
            quantize(self.f16, outtype="q4_k", calibrate=images, save_calibration=path, dry_run=True)
        return path

    def upstream(self, choice: str) -> Row:
        def write(path: Path) -> None:
            subprocess.run(llama_quantize.command(self.f16, path, choice), check=True, capture_output=True)

        return self._row(UPSTREAM, choice, write)

    def ours(self, tool: str, choice: str | int) -> Row:
        """`choice` is an outtype or a size."""
        options: dict[str, Any] = {"outtype" if isinstance(choice, str) else "max_size": choice}

        def write(path: Path) -> None:
            convert(self.source, path, calibrate=self.calibration if tool == CALIBRATED else None, **options)

        return self._row(tool, choice if isinstance(choice, str) else f"--max-size {choice}", write)

    def _row(self, tool: str, choice: str, write: Callable[[Path], None]) -> Row:
        record, file = self.results / f"{tool} {choice}.json", self.work / "trial.gguf"
        if not record.exists():
            write(file)
            record.write_text(json.dumps([file.stat().st_size, self._errors(file)]))
        row = Row(tool, choice, *json.loads(record.read_text()))
        each = " ".join(f"{error:.3f}" for error in row.errors)
        print(f"{tool:20} {choice:20} {row.size / 1e6:6.2f} MB  error {row.error:.4f}  ({each})", flush=True)
        return row

    def _errors(self, file: Path) -> list[float]:
        with Mtmd(file, flash_attention=True) as runtime:
            actual = [runtime.encode(image, chunks=[tile]).rows for _, image, tile in self.views]
        return [float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in zip(actual, self.expected, strict=True)]


def plot(rows: list[Row], title: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for tool, colour, marker in ((UPSTREAM, "#777777", "s"), (PLAIN, "#0072b2", "o"), (CALIBRATED, "#d55e00", "D")):
        own = sorted((row for row in rows if row.tool == tool), key=lambda row: row.size)
        axes.plot([row.size / 1e6 for row in own], [row.error for row in own], marker=marker, color=colour, label=tool)
        for row in own if tool == UPSTREAM else ():
            axes.annotate(row.choice, (row.size / 1e6, row.error), (5, 5), textcoords="offset points", color=colour)
    ticks = [0.02, 0.03, 0.05, 0.1, 0.2, 0.3]
    axes.set(yscale="log", xlabel="file size (MB)", ylabel="relative error of the embeddings", title=title)
    axes.set_yticks(ticks, list(map(str, ticks)))
    axes.minorticks_off()
    axes.margins(0.09)
    axes.grid(alpha=0.3)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "vlmconv"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the files and the results")
    parser.add_argument("--tower", choices=("SmolVLM-256M", SIGLIP), default="SmolVLM-256M")
    parser.add_argument("--tuning", action="store_true", help="use the images by which constants may be chosen")
    parser.add_argument("--plot", type=Path, help="an SVG file to draw")
    parser.add_argument("--quick", action="store_true", help="compare at the size of Q4_K_M only")
    args = parser.parse_args()
    benchmark = Benchmark(args.tower, args.work, args.tuning)
    print("Views:", ", ".join(f"{view.name} {view.tile}" for view in benchmark.views))

    rows, missed = [], []
    for choice in ["Q4_K_M"] if args.quick else PEER_TYPES:
        upstream = benchmark.upstream(choice)
        plain = benchmark.ours(PLAIN, upstream.size)
        # Q4_0 has the least size there is, which leaves no room for the 96 bytes that name a calibration.
        calibrated = benchmark.ours(CALIBRATED, "q4_k" if choice == "Q4_0" else upstream.size)
        print(f"  against {choice}: {plain.ratio(upstream)}; calibrated {calibrated.ratio(upstream)}")
        if plain.error > upstream.error:
            missed.append(f"uncalibrated, at most the error of {choice}: {plain.ratio(upstream)}")
        if choice == "Q4_K_M" and calibrated.error > 0.65 * upstream.error:
            missed.append(f"calibrated, at most 0.65 of the error of {choice}: {calibrated.ratio(upstream)}")
        rows += [upstream, plain, calibrated]
    if args.plot:
        plot(rows, args.tower, args.plot)
    print("\n".join(f"Target missed: {target}" for target in missed) or "All targets are met.")
    return 1 if missed else 0


if __name__ == "__main__":
    raise SystemExit(main())
