"""Error against size for the trained SmolVLM-256M: vlmconv's files and those of llama.cpp's quantizer.

Every file runs in libmtmd on the CPU, and is compared with transformers in float32 on images that calibration never
saw. Needs the `dev` extra. Run `python tools/benchmark_quality.py --work DIR`; what DIR already holds is used again.
"""

import argparse
import ctypes
import json
import os
import pydoc
import textwrap
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont
import skimage.data

from vlmconv.api.convert import convert
from vlmconv.api.opening import open_source
from vlmconv.api.quantize import quantize
from vlmconv.running.libmtmd import Mtmd
from vlmconv.running.media import Image
from vlmconv.tensor import Floats
from vlmconv.verification.references import find_references

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SAMPLES = Path(skimage.data.__file__).parent
CALIBRATION = ("astronaut.png", "coffee.png", "rocket.jpg", "camera.png", "gravel.png")  # and a typeset page
PHOTOGRAPHS = ("chelsea.png", "motorcycle_left.png", "coins.png", "ihc.png", "hubble_deep_field.jpg")
DOCUMENTS = ("page.png", "text.png")
#: Of each image, the overview is compared, which comes last, and every third tile before it.
_TILE_STEP = 3
_PER_TILE = ("pixel_values", "pixel_attention_mask")

PEER, PLAIN, CALIBRATED = "llama.cpp", "vlmconv", "vlmconv, calibrated"
PEER_TYPES = {"Q4_0": 2, "Q4_K_S": 14, "Q4_K_M": 15, "Q5_K_M": 17, "Q6_K": 18, "Q8_0": 7}


class Row(NamedTuple):
    tool: str
    choice: str
    size: int
    #: Per tile, photographs first.
    errors: list[float]

    @property
    def error(self) -> float:
        return float(np.mean(self.errors))

    def ratio(self, other: "Row") -> str:
        """Of the two errors, with the standard error of their difference over the tiles."""
        spread = np.subtract(self.errors, other.errors).std(ddof=1) / len(self.errors) ** 0.5
        return f"{self.error / other.error:.4f} +- {spread / other.error:.2f}"


class Benchmark:
    def __init__(self, source: str, work: Path) -> None:
        self.source, self.work = source, work

    @cached_property
    def images(self) -> list[tuple[Image, range]]:
        """Each test image with the tiles that are compared."""
        images = [Image.read(SAMPLES / name) for name in (*PHOTOGRAPHS, *DOCUMENTS)]
        with Mtmd(self.f16) as runtime:
            counts = [sum(isinstance(part, int) for part in runtime.layout(image)) for image in images]
        return [(image, range(count)[::-_TILE_STEP]) for image, count in zip(images, counts, strict=True)]

    @cached_property
    def f16(self) -> Path:
        return convert(self.source, self.work / "f16.gguf", outtype="f16").path

    @cached_property
    def expected(self) -> Floats:
        path = self.work / "expected.npy"
        if not path.exists():
            reference, rows = find_references(open_source(self.source, {}))["vision"], []
            for image, tiles in self.images:
                inputs = reference.preprocess(image)
                rows += [reference.embed({key: inputs[key][:, [tile]] for key in _PER_TILE}) for tile in tiles]
            np.save(path, np.stack(rows))
        return np.asarray(np.load(path))

    @cached_property
    def calibration(self) -> Path:
        path, folder = self.work / "calibration.safetensors", self.work / "images"
        if not path.exists():
            folder.mkdir(exist_ok=True)
            for name in CALIBRATION:
                (folder / name).write_bytes((SAMPLES / name).read_bytes())
            typeset_page().save(folder / "typeset.png")
            wall, cpu = time.perf_counter(), sum(os.times()[:4])
            quantize(self.f16, max_size="66M", calibrate=folder, save_calibration=path, dry_run=True)
            print(f"calibration: {time.perf_counter() - wall:.0f} s, {sum(os.times()[:4]) - cpu:.0f} s of CPU time")
        return path

    def peer(self, choice: str) -> Row:
        return self._row(PEER, choice, lambda path: quantize_with_llama_cpp(self.f16, path, PEER_TYPES[choice]))

    def ours(self, tool: str, choice: str | int) -> Row:
        """`choice` is an outtype or a size."""
        options: dict[str, Any] = {"outtype" if isinstance(choice, str) else "max_size": choice}

        def write(path: Path) -> None:
            convert(self.source, path, calibrate=self.calibration if tool == CALIBRATED else None, **options)

        return self._row(tool, choice if isinstance(choice, str) else f"--max-size {choice}", write)

    def _row(self, tool: str, choice: str, write: Callable[[Path], None]) -> Row:
        record, file = self.work / f"{tool} {choice}.json", self.work / "trial.gguf"
        if not record.exists():
            write(file)
            record.write_text(json.dumps([file.stat().st_size, self._errors(file)]))
        row = Row(tool, choice, *json.loads(record.read_text()))
        split = sum(len(tiles) for _, tiles in self.images[: len(PHOTOGRAPHS)])
        parts = f"photographs {np.mean(row.errors[:split]):.4f}  documents {np.mean(row.errors[split:]):.4f}"
        print(f"{tool:20} {choice:20} {row.size / 1e6:6.2f} MB  error {row.error:.4f}  {parts}", flush=True)
        return row

    def _errors(self, file: Path) -> list[float]:
        with Mtmd(file, flash_attention=True) as runtime:
            actual = [runtime.encode(image, chunks=[tile]).rows for image, tiles in self.images for tile in tiles]
        return [float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in zip(actual, self.expected, strict=True)]


def typeset_page() -> PIL.Image.Image:
    page = PIL.Image.new("RGB", (900, 1200), "white")
    text = textwrap.fill(" ".join(pydoc.getdoc(argparse).split()), 72)
    PIL.ImageDraw.Draw(page).multiline_text((50, 50), text, "black", PIL.ImageFont.load_default(23), spacing=9)
    return page


def quantize_with_llama_cpp(source: Path, target: Path, file_type: int) -> None:
    import llama_cpp

    llama_cpp._logger.set_verbose(False)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = file_type
    if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(settings)):
        raise SystemExit(f"llama.cpp could not quantize {source}")


def plot(rows: list[Row], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for tool, colour, marker in ((PEER, "#777777", "s"), (PLAIN, "#0072b2", "o"), (CALIBRATED, "#d55e00", "D")):
        own = sorted((row for row in rows if row.tool == tool), key=lambda row: row.size)
        axes.plot([row.size / 1e6 for row in own], [row.error for row in own], marker=marker, color=colour, label=tool)
        for row in own if tool == PEER else ():
            axes.annotate(row.choice, (row.size / 1e6, row.error), (5, 5), textcoords="offset points", color=colour)
    ticks = [0.02, 0.03, 0.05, 0.1, 0.2, 0.3]
    axes.set(yscale="log", xlabel="file size (MB)", ylabel="relative error of the embeddings", title="SmolVLM-256M")
    axes.set_yticks(ticks, list(map(str, ticks)))
    axes.minorticks_off()
    axes.margins(0.09)
    axes.grid(alpha=0.3)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "vlmconv"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the files and the results")
    parser.add_argument("--source", default=MODEL, help="a local copy of the model")
    parser.add_argument("--plot", type=Path, help="an SVG file to draw")
    parser.add_argument("--quick", action="store_true", help="compare at the size of Q4_K_M only")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    benchmark = Benchmark(args.source, args.work)

    rows, missed = [], []
    benchmark.ours(PLAIN, "f16")
    for choice in ["Q4_K_M"] if args.quick else PEER_TYPES:
        peer = benchmark.peer(choice)
        size = min(peer.size, 66_000_000) if choice == "Q4_K_M" else peer.size
        plain = benchmark.ours(PLAIN, size)
        # Q4_0 has the least size there is, which leaves no room for the 96 bytes that name a calibration.
        calibrated = benchmark.ours(CALIBRATED, "q4_k" if choice == "Q4_0" else size)
        print(f"  against {choice}: {plain.ratio(peer)}; calibrated {calibrated.ratio(peer)}")
        if plain.error > peer.error:
            missed.append(f"uncalibrated, at most the error of {choice}: {plain.ratio(peer)}")
        if choice == "Q4_K_M" and calibrated.error > 0.65 * peer.error:
            missed.append(f"calibrated, at most 0.65 of the error of {choice}: {calibrated.ratio(peer)}")
        rows += [peer, plain, calibrated]
    if args.plot:
        plot(rows, args.plot)
    print("\n".join(f"Target missed: {target}" for target in missed) or "All targets are met.")
    return 1 if missed else 0


if __name__ == "__main__":
    raise SystemExit(main())
