"""Converts and verifies real models' configs at their real widths, cut to two blocks and with random weights.

python -m tools.verify_real_configs FOLDER [NAME ...] [--outtype TYPE]

FOLDER holds a subfolder for each model, with its configs and a `tensors.json`, as for VLMCONV_STAND_INS in the tests.
"""

import argparse
import json
import re
import struct
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import vlmconv
from testkit.harness.checkpoints import styled
from testkit.harness.published import write_stand_in

Shapes = dict[str, list[int]]

_NUMBERED = re.compile(r"(.*\.(?:layers?|blocks|\w+_list)\.)(\d+)(\..*)")
_DEPTH = re.compile(r"(\w+_)?num_(hidden_)?layers|(encoder_)?layers|depth")
_TOWER = re.compile(r"(vision|audio|encoder)_config")
#: A text model's table is left at zero, which spares gigabytes.
_TEXT_TABLES = (".embed_tokens.weight", ".tok_embeddings.weight")
#: llama.cpp cannot run DeepSeek-OCR's SAM without its third block, the first with global attention.
_SAM_BLOCKS = 3
#: By model type, the depths that some real configs leave to the code.
_UNSTATED: dict[str, dict[str, Any]] = {
    "idefics3": {"num_hidden_layers": 2},
    "smolvlm": {"num_hidden_layers": 2},
    "qwen2_5_vl": {"depth": 2, "fullatt_block_indexes": [1]},
}


def cut_tensors(shapes: Shapes) -> Shapes:
    """Keeps the first block of each series and the last, which is the one with full attention if any is."""
    matches = {name: _NUMBERED.fullmatch(name) for name in shapes}
    last: dict[str, int] = {}
    for found in filter(None, matches.values()):
        last[found[1]] = max(last.get(found[1], 0), int(found[2]))
    kept: Shapes = {}
    for name, match in matches.items():
        if match and ".sam_model." in name:
            kept |= {name: shapes[name]} if int(match[2]) < _SAM_BLOCKS else {}
        elif match is None or int(match[2]) == 0 or (last[match[1]] < 3 and "_list" not in name):
            kept[name] = shapes[name]
        elif int(match[2]) == last[match[1]]:
            kept[f"{match[1]}1{match[3]}"] = shapes[name]
    return kept


def cut_config(section: dict[str, Any], in_tower: bool = False) -> None:
    for key, value in list(section.items()):
        if key == "sam_vit_b":
            value["layers"] = _SAM_BLOCKS
        elif isinstance(value, dict):
            cut_config(value, in_tower or bool(_TOWER.fullmatch(key)))
            if key == "qwen2-0-5b":  # DeepSeek's code holds the depths of this encoder and of Janus's tower.
                value["num_hidden_layers"] = 2
            elif in_tower and key == "params":
                value["select_layer"] = 2
        elif key == "insert_layer_id":
            section[key] = 0
        elif in_tower and _DEPTH.fullmatch(key):
            section[key] = min(value, 2)
        elif in_tower and key.endswith("_indexes") and value:
            section[key] = [0, 1] if "deepstack" in key else [1]


def fill(path: Path) -> None:
    """Gives a sparse BF16 file random values, of the sizes that the families' tests use."""
    random = np.random.default_rng(0)
    with open(path, "r+b") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        for name, entry in json.loads(file.read(length)).items():
            if not name.endswith(_TEXT_TABLES):
                noise = (random.random(entry["shape"], np.float32) - 0.5) * 12**0.5
                values = np.asarray(styled(name, noise), np.float32)
                if name.endswith(("_min", "_max")):  # The bounds of a clamp.
                    values = values * np.float32(8 if name.endswith("_max") else -8)
                file.seek(8 + length + entry["data_offsets"][0])
                file.write((values.reshape(-1).view(np.uint32) >> 16).astype("<u2").tobytes())


def check(source: Path, outtype: str) -> tuple[bool, str]:
    """A model that `convert` refuses at its full depth too counts as no failure."""
    with tempfile.TemporaryDirectory() as scratch:
        whole, folder = Path(scratch, "whole"), Path(scratch, source.name)
        try:
            vlmconv.plan(write_stand_in(source, whole))
        except vlmconv.PlanError as error:
            return True, f"not converted: {error.problems[0]}"
        config = json.loads((write_stand_in(source, folder, cut_tensors) / "config.json").read_text())
        if unstated := _UNSTATED.get(config.get("model_type")):
            config["vision_config"] = unstated | config["vision_config"]
        cut_config(config)
        (folder / "config.json").write_text(json.dumps(config))
        fill(folder / "model.safetensors")
        try:
            result = vlmconv.convert(folder, Path(scratch, "mmproj.gguf"), outtype=outtype, verify=True, accept="all")
        except vlmconv.VlmconvError as error:
            return False, f"error: {error}"
    lines = []
    for each in result.verification:
        (found,) = each.checks
        figure = found.diagnosis.message if found.diagnosis else f"{found.correctness.relative_error:.1e}"
        known = "".join(f", {known.name}" for known in found.known_differences)
        lines.append(f"{found.modality} {each.status}: {figure}{known}")
    return result.written, "; ".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--outtype", default="auto")
    args = parser.parse_intermixed_args()
    failures = 0
    for name in args.names or sorted(path.parent.name for path in args.folder.glob("*/tensors.json")):
        start = time.perf_counter()
        passed, outcome = check(args.folder / name, args.outtype)
        failures += not passed
        print(f"{name} ({time.perf_counter() - start:.0f} s): {outcome}", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
