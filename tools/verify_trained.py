"""Tries `verify` on trained towers: right files must pass in every type, and small faults be found and placed.

python -m tools.verify_trained WORK [TOWER ...] [--types TYPE ...] [--speech FILE] [--sample] [--converter]

WORK keeps the checkpoints and files between runs. --sample tries each fault, and each input but the generated one,
in one type only, by turns. A faulty file gets only the check of the file, and repeated passes are reused.
--converter also puts each fault into the converter, in f16. Those that are too small to see are listed.
"""

import argparse
import sys
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import PIL.Image
import skimage.data
from huggingface_hub import snapshot_download

import vlmconv
from testkit.faults import faulty_converter, small_faults
from testkit.harness import edited
from testkit.tower_swaps import TOWER_SWAPS
from vlmconv.api.verify import conversions
from vlmconv.mmproj.reader import GgufFile, read_mmproj
from vlmconv.pipeline.opening import open_source
from vlmconv.runtime.media import Image, Sound
from vlmconv.verification import encoder as encoder_checks
from vlmconv.verification.parity.passes import ModelPass, Run
from vlmconv.verification.references import find_references
from vlmconv.verification.run import Session

TYPES = ("f16", "bf16", "q8_0", "q4_k_m", "calibrated")
WHOLE_MODEL = "SmolVLM2-256M-Video-Instruct"


def checkpoint(tower: str, folder: Path) -> Path:
    if tower == WHOLE_MODEL:
        return Path(snapshot_download(f"HuggingFaceTB/{tower}", allow_patterns=["*.json", "model.safetensors"]))
    if not (folder / "checkpoint/model.safetensors").exists():
        TOWER_SWAPS[tower](folder / "checkpoint")
    return folder / "checkpoint"


def pictures(folder: Path, names: tuple[str, ...], strips: bool) -> Path:
    """Squares, which no family letterboxes; or strips, which cost a tiling model the fewest views."""
    folder.mkdir(exist_ok=True)
    for name in names:
        picture = PIL.Image.new("RGB", (224, 224), "white")
        if name != "blank":
            picture = PIL.Image.fromarray(getattr(skimage.data, name)()).convert("RGB")
        side = min(picture.size)
        picture = picture.crop((0, 0, picture.width, picture.width // 4) if strips else (0, 0, side, side))
        picture.save(folder / f"{name}.{'jpg' if name == 'coffee' else 'png'}")
    return folder


def digest(value: object) -> Hashable:
    """Equal for files and inputs that give equal passes."""
    if isinstance(value, GgufFile):
        keys = sorted(item for item in value.metadata.items() if not item[0].startswith("general."))
        return repr(keys), frozenset(
            (name, tensor.type, tensor.shape, zlib.crc32(tensor.raw(0, tensor.size).data))
            for name, tensor in value.tensors.items()
        )
    if isinstance(value, Image | Sound):
        return str(value), (value.pixels if isinstance(value, Image) else value.samples).tobytes()
    return value


def remembered(function: Callable[..., Any], key: Callable[..., Hashable]) -> Callable[..., Any]:
    results: dict[Hashable, Any] = {}

    def call(*args: Any, **options: Any) -> Any:
        if (found := key(*args, **options)) not in results:
            results[found] = function(*args, **options)
        return results[found]

    return call


@contextmanager
def passes_reused() -> Iterator[None]:
    """Files of several types have one exact copy, and all files of a tower one model."""
    model = remembered(ModelPass, lambda reference, _, *rest: (reference, *map(digest, rest)))
    run = remembered(Run.of, lambda file, model, _, media=None, **rest: (digest(file), model, digest(media), *rest))
    following = remembered(ModelPass.following, lambda *args: args)
    with patch.object(encoder_checks, "ModelPass", model), patch.object(Run, "of", run):  # noqa: SIM117
        with patch.object(ModelPass, "following", following):
            yield


def trials(tower: str, args: argparse.Namespace) -> Iterator[tuple[bool, str]]:
    folder, is_audio = args.work / tower, "whisper" in tower
    folder.mkdir(parents=True, exist_ok=True)
    source, strips = checkpoint(tower, folder), tower == WHOLE_MODEL
    if is_audio:
        inputs, samples = [args.speech], args.speech.parent
    else:
        inputs = sorted(pictures(folder / "inputs", ("astronaut", "coffee", "page", "blank"), strips).iterdir())
        samples = pictures(folder / "samples", ("chelsea", "rocket", "text"), strips)
    opened, encoder = open_source(source, {}), "audio" if is_audio else "vision"
    session = partial(
        Session, references=find_references(opened), conversions=partial(conversions, opened), accept=["all"]
    )
    for type_ in args.types:
        if not (file := folder / f"{type_}.gguf").exists():
            calibrate = samples if type_ == "calibrated" else None
            vlmconv.convert(source, file, outtype="q4_k_m" if calibrate else type_, calibrate=calibrate, accept="all")
        turn = (TYPES.index(type_) + [*TOWER_SWAPS, WHOLE_MODEL].index(tower)) % len(TYPES)
        share = slice(turn, None, len(TYPES)) if args.sample else slice(None)
        with session(read_mmproj(file)) as right:
            results = [right.compare(encoder), *right.compare_all({encoder: inputs[share]}, [], None)]
        for check in (result.check for result in results):
            figures = check.correctness.relative_error, check.cost.relative_error, check.delivery.relative_error
            line = "without rounding {:.1e}, cost {:.1e}, delivered {:.1e}".format(*(each or 0 for each in figures))
            # A tower may amplify the slight difference between two JPEG decoders, which is then rightly reported.
            is_decoder = check.correctness.right and check.delivery.causes == ("misread file",)
            good = (
                bool(check.passed or is_decoder) and not check.correctness.deviations and not check.correctness.warnings
            )
            name = check.path.name if check.path else "generated"
            yield good, f"{type_}, {name}: {line} {check.diagnosis or ''}"
        for name, (edit, where, block, word) in list(small_faults(read_mmproj(file)).items())[share]:
            with session(read_mmproj(edited(file, folder / "faulty.gguf", edit))) as faulty:
                basis = faulty.checks_of(encoder).basis
            found = basis.fault or basis.parity.diagnosis
            placed = found is not None and (found.where, found.block) == (where, block) and word in found.message
            yield placed, f"{type_}, {name}: {found.message if found else 'passed'}"
    for name, (edit, *_) in small_faults(read_mmproj(file)).items() if args.converter else ():
        with faulty_converter(edit):
            faulty_file = vlmconv.convert(source, folder / "faulty.gguf", outtype="f16", accept="all", force=True).path
            with session(read_mmproj(faulty_file)) as faulty:
                parity = faulty.checks_of(encoder).basis.parity
        seen = "too small to see" if parity.outcome == "agrees" else parity.diagnosis or parity.outcome
        yield True, f"in the converter, {name}: error {parity.error or 0:.1e}, {seen}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("towers", nargs="*", help=f"of {', '.join([*TOWER_SWAPS, WHOLE_MODEL])}; default: all")
    parser.add_argument("--types", nargs="+", choices=TYPES, default=TYPES)
    parser.add_argument("--speech", type=Path, help="30 s of it, in a folder of audio files to calibrate on")
    parser.add_argument("--sample", action="store_true")
    parser.add_argument("--converter", action="store_true")
    args = parser.parse_args()
    towers = args.towers or [*TOWER_SWAPS, WHOLE_MODEL]
    if args.speech is None and any("whisper" in tower for tower in towers):
        parser.error("Whisper's towers need --speech")
    failures = 0
    for tower in towers:
        with passes_reused():
            for good, line in trials(tower, args):
                failures += not good
                print(f"{'ok ' if good else 'BAD'} {tower}, {line}", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
