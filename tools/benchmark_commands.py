"""Times every command, and its function in a process that has called it before, on a small and a large checkpoint.

    python -m tools.benchmark_commands --llama-cpp PATH/TO/llama.cpp [--scratch DIR] [NAME ...]

The small one is trained granite-docling-258M. The large one is generated, with the sizes of Qwen3-VL-2B; the clone
supplies its vocabulary. `tools.benchmark_serve` times the proxy.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import PIL.Image
import skimage.data
from huggingface_hub import snapshot_download

import vlmconv
from tools.benchmark import Rows, ours
from tools.benchmark_export import MODELS

SMALL = "ibm-granite/granite-docling-258M"
#: A command's arguments, and the same call in Python. Either may be absent.
Call = tuple[list[object] | None, Callable[[], Any]]


def calls(source: Path, work: Path) -> dict[str, Call]:
    """All outputs lie in `work / "out"`, which is emptied before each run."""
    out, file, other = work / "out", work / "mmproj.gguf", work / "q8_0.gguf"
    photo, small, manifest = work / "photo.jpg", work / "small.png", work / "vlmconv.toml"
    astronaut = PIL.Image.fromarray(skimage.data.astronaut())
    astronaut.resize((4032, 3024)).save(photo, quality=90)
    astronaut.save(small)
    vlmconv.quantize(vlmconv.convert(source, file).path, other)
    manifest.write_text(f'[targets.a]\nsource = {json.dumps(str(source))}\noutfile = "out/a.gguf"\n')
    vlmconv.lock(manifest)
    locked: dict[str, Call] = {
        name: ([name, "--manifest", manifest], partial(getattr(vlmconv, name), manifest))
        for name in ("lock", "check", "build")
    }
    preprocessor = vlmconv.Preprocessor(file)
    return {
        "models": (["models"], vlmconv.models),
        "plan": (["convert", source, "--dry-run"], lambda: vlmconv.plan(source)),
        "convert": (["convert", source, "-o", out], lambda: vlmconv.convert(source, out)),
        "export": (
            ["export", source, "-o", out, "--text-type", "q4_k_m"],
            lambda: vlmconv.export(source, out, text_type="q4_k_m"),
        ),
        "quantize": (
            ["quantize", file, "-o", out, "--outtype", "q4_k_m"],
            lambda: vlmconv.quantize(file, out, outtype="q4_k_m"),
        ),
        "inspect": (["inspect", file], lambda: vlmconv.inspect(file)),
        "diff": (["diff", file, other], lambda: vlmconv.diff(file, other)),
        "tokens": (["tokens", file, "--image", photo], lambda: vlmconv.tokens(file, image=photo)),
        "preprocess": (["preprocess", file, photo, "-o", out], lambda: vlmconv.preprocess(file, photo, out)),
        "Preprocessor": (None, lambda: preprocessor(photo)),
        **locked,
        "encode": (["encode", file, "--image", small, "-o", out / "a.npy"], lambda: vlmconv.encode(file, image=small)),
        "verify": (["verify", file, "--source", source], lambda: vlmconv.verify(file, source)),
    }


def cell(name: str, call: Call, work: Path, runs: int) -> str:
    def emptied(run: Callable[[], float]) -> float:
        shutil.rmtree(work / "out", ignore_errors=True)
        (work / "out").mkdir()
        os.sync()
        return run()

    def function() -> float:
        start = time.perf_counter()
        call[1]()
        return time.perf_counter() - start

    def command() -> float:
        return Rows(work, None, None).measure(ours(*call[0] or ())._replace(status=int(name == "diff"))).seconds

    runs = 1 if name in ("encode", "verify") else runs
    warm = statistics.median([emptied(function) for _ in range(runs + 1)][1:])
    whole = f"{statistics.median(emptied(command) for _ in range(runs)):.2f}" if call[0] else ""
    return f"{whole} | {warm:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="a clone of llama.cpp")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scratch", type=Path, help="where to keep the large checkpoint for another run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        generated = (args.scratch or Path(large)).resolve() / "2b"
        if not (generated / "model.safetensors").exists():
            MODELS["2b"].write(generated, args.llama_cpp)
        trained = Path(snapshot_download(SMALL, allow_patterns=["*.json", "*.jinja", "*.txt", "model.safetensors"]))
        sides = [(calls(source, Path(work)), Path(work)) for source, work in ((trained, small), (generated, large))]
        print("| Seconds | Small: command | function | Large: command | function |\n" + "|---" * 5 + "|")
        for name in args.names or sides[0][0]:
            cells = (cell(name, each[name], work, args.runs) for each, work in sides)
            print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
