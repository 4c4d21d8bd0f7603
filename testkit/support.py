"""A tiny checkpoint that tests can edit, and ways to run the command line on it."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from testkit.synthetic import PROCESSOR, Synthetic, bf16_values
from vlmconv.core.tensor import widen
from vlmconv.mmproj.contents import Contents, Entry
from vlmconv.mmproj.reader import read_gguf
from vlmconv.writing.sinks import emit

ROOT = Path(__file__).parent.parent
BLOCK = "vision_model.encoder.layers.1"


def located(variable, what):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to {what}")
    return Path(os.environ[variable])


class Editable:
    """An InternVL checkpoint in F32, whose `config`, `processor` and `tensors` can be changed before `save`."""

    def __init__(self, folder, **sizes):
        model = Synthetic(**sizes)
        self.folder = folder
        self.config = model.config()
        self.tower = self.config["vision_config"]
        self.processor = dict(PROCESSOR)
        self.tensors = {name: widen(bf16_values(name, shape), "BF16") for name, shape in model.shapes().items()}

    def save(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "config.json").write_text(json.dumps(self.config))
        (self.folder / "preprocessor_config.json").write_text(json.dumps(self.processor))
        save_file({k: np.ascontiguousarray(v) for k, v in self.tensors.items()}, self.folder / "model.safetensors")
        return self.folder


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def process(*arguments, cwd=None, **environment):
    """Run Python in a process of its own, with this checkout importable."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        capture_output=True,
        text=True,
        timeout=120,
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


def edited(source, target, metadata=None, types=None, names=None):
    """Copy a GGUF with some keys, tensor types or tensor names changed. None removes a key or a tensor."""
    file = read_gguf(source)
    keys = {key: value for key, value in {**file.metadata, **(metadata or {})}.items() if value is not None}
    entries = [
        Entry(new, (types or {}).get(name, tensor.type), "", tensor)
        for name, tensor in file.tensors.items()
        if (new := (names or {}).get(name, name))
    ]
    emit(Contents.of(keys, entries), target, digest=False, threads=1, progress=None)
    return target
