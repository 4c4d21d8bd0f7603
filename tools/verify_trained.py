"""Holds `verify` to its word on trained towers: right files pass in every type, and small faults are found and placed.

python -m tools.verify_trained WORK [TOWER ...] [--types TYPE ...] [--speech FILE] [--sample]

WORK keeps the checkpoints and files between runs. All of it takes some hours of one core; --sample tries each input
and each fault in one type only, by turns.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import PIL.Image
import skimage.data
from huggingface_hub import snapshot_download

import vlmconv
from tests.families.harness import edited
from tests.verification.faults import small_faults
from tests.verification.grafts import GRAFTS
from vlmconv.mmproj.reader import read_mmproj

TYPES = ("f16", "bf16", "q8_0", "q4_k_m", "calibrated")
WHOLE_MODEL = "SmolVLM2-256M-Video-Instruct"


def checkpoint(tower: str, folder: Path) -> Path:
    if tower == WHOLE_MODEL:
        return Path(snapshot_download(f"HuggingFaceTB/{tower}", allow_patterns=["*.json", "model.safetensors"]))
    if not (folder / "checkpoint/model.safetensors").exists():
        GRAFTS[tower](folder / "checkpoint")
    return folder / "checkpoint"


def pictures(folder: Path, names: tuple[str, ...], strips: bool) -> Path:
    """Squares, which no family letterboxes; or strips, which cost a tiling model the fewest views."""
    folder.mkdir(exist_ok=True)
    for name in names:
        picture = PIL.Image.new("RGB", (300, 300), "white")
        if name != "blank":
            picture = PIL.Image.fromarray(getattr(skimage.data, name)()).convert("RGB")
        side = min(picture.size)
        picture = picture.crop((0, 0, picture.width, picture.width // 4) if strips else (0, 0, side, side))
        picture.save(folder / f"{name}.{'jpg' if name == 'coffee' else 'png'}")
    return folder


def trials(tower: str, args: argparse.Namespace) -> Iterator[tuple[bool, str]]:
    folder, sound = args.work / tower, "whisper" in tower
    folder.mkdir(parents=True, exist_ok=True)
    source, strips = checkpoint(tower, folder), tower == WHOLE_MODEL
    if sound:
        inputs, samples = [args.speech], args.speech.parent
    else:
        inputs = sorted(pictures(folder / "inputs", ("astronaut", "coffee", "page", "blank"), strips).iterdir())
        samples = pictures(folder / "samples", ("chelsea", "rocket", "text"), strips)
    for type_ in args.types:
        if not (file := folder / f"{type_}.gguf").exists():
            calibrate = samples if type_ == "calibrated" else None
            vlmconv.convert(source, file, outtype="q4_k_m" if calibrate else type_, calibrate=calibrate)
        share = slice(TYPES.index(type_), None, len(TYPES)) if args.sample else slice(None)
        given = [*inputs, *inputs][: max(len(inputs), len(TYPES))][share] if args.sample else inputs
        for check in vlmconv.verify(
            file, source, audio=given if sound else None, image=None if sound else given
        ).checks:
            assert check.correctness and check.cost
            figures = f"{check.correctness.relative_error:.1e}, cost {check.cost.relative_error:.1e}"
            right = check.passed and not check.correctness.deviations
            yield right, f"{type_}, {check.path.name if check.path else 'generated'}: {figures} {check.diagnosis or ''}"
        for name, (edit, where, block, word) in list(small_faults(read_mmproj(file)).items())[share]:
            found = vlmconv.verify(edited(file, folder / "faulty.gguf", edit), source).checks[0].diagnosis
            placed = found is not None and (found.where, found.block) == (where, block) and word in found.message
            yield placed, f"{type_}, {name}: {found.message if found else 'passed'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("towers", nargs="*", help=f"of {', '.join([*GRAFTS, WHOLE_MODEL])}; default: all")
    parser.add_argument("--types", nargs="+", choices=TYPES, default=TYPES)
    parser.add_argument("--speech", type=Path, help="30 s of it, in a folder of sounds to calibrate on")
    parser.add_argument("--sample", action="store_true")
    args = parser.parse_args()
    towers = args.towers or [*GRAFTS, WHOLE_MODEL]
    if args.speech is None and any("whisper" in tower for tower in towers):
        parser.error("Whisper's towers need --speech")
    failures = 0
    for tower in towers:
        for good, line in trials(tower, args):
            failures += not good
            print(f"{'ok ' if good else 'BAD'} {tower}, {line}", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
