"""Tiny checkpoints. The original model's class gives the shapes; each value follows from the tensor's name alone."""

import copy
import hashlib
import json
import math
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from vlmconv.sources import open_checkpoint
from vlmconv.verification.references import find_references
from vlmconv.verification.references.loading import wanted_tensors


class Tensors(dict):
    """Torch tensors by name, with the weightless `model` that they belong to."""

    model = None


@dataclass(frozen=True)
class Tiny:
    """Called with a folder, it writes a checkpoint there, under the names that the model has in memory."""

    #: File names, and their JSON, text or bytes.
    files: Mapping
    #: Names and shapes of more tensors, such as the text model's embeddings, or of all if there is no reference.
    extra: Mapping = field(default_factory=dict)
    #: Patterns of names, each with a function from the usual values to those that the tensor is to have.
    values: Mapping[str, Callable] = field(default_factory=dict)
    dtype: torch.dtype = torch.bfloat16
    layouts: tuple = ()
    written_files: Mapping | None = None

    def laid_out(self, *layouts, files=None, dtype=None):
        """The same weights, passed through functions from tensors to tensors, and with other files if given."""
        changes = {"written_files": files or self.written_files, "dtype": dtype or self.dtype}
        return replace(self, layouts=self.layouts + layouts, **changes)

    def but(self, changes, file="config.json"):
        """Another model: one with these dotted keys of `file` set, or removed by None."""
        files = copy.deepcopy(dict(self.files))
        for key, value in changes.items():
            *sections, last = key.split(".")
            section = files[file]
            for name in sections:
                section = section.setdefault(name, {})
            section[last] = value
            if value is None:
                del section[last]
        return replace(self, files=files)

    def tensors(self):
        with tempfile.TemporaryDirectory() as folder:
            tensors = skeleton(write_files(Path(folder), self.files))
        shapes = {name: tensor.shape for name, tensor in tensors.items()} | dict(self.extra)
        assert shapes, "no reference claims this config, and no tensors are listed"
        for name, shape in shapes.items():
            values = seeded(name, tuple(shape))
            for pattern, function in self.values.items():
                values = function(values) if re.search(pattern, name) else values
            tensors[name] = torch.tensor(np.asarray(values, np.float32)).bfloat16().to(self.dtype)
        return lay_out(tensors, self.layouts)

    def __call__(self, folder):
        write_files(folder, self.written_files or self.files)
        tensors = {name: tensor.contiguous().clone() for name, tensor in self.tensors().items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder


def seeded(name, shape):
    # A generator's raw bits are the same in every numpy; its distributions need not be.
    bits = np.random.PCG64(int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])).random_raw(math.prod(shape))
    return styled(name, (((bits >> np.uint64(40)) / 2**23 - 1) * math.sqrt(3)).reshape(shape))


def styled(name, noise):
    """Values of the size that keeps every tensor's effect visible: matrices keep the signal's scale."""
    shape = np.shape(noise)
    if name.endswith("bias"):
        return 0.2 * noise
    if re.search(r"pos(ition|_emb)|cls_|class_emb", name):
        return 0.5 * noise
    if len(shape) < 2:
        return 1 + 0.25 * noise
    return noise / math.sqrt(math.prod(shape[1:]))


def skeleton(folder):
    """The tensors, on the meta device, of every encoder of the configs in `folder` that has a reference."""
    tensors = Tensors()
    for reference in find_references(open_checkpoint(folder)).values():
        tensors.model = reference.skeleton()
        tensors.update(wanted_tensors(tensors.model, reference.parts))
    return tensors


def write_files(folder, files):
    for name, content in files.items():
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def lay_out(tensors, layouts):
    for layout in layouts:
        model, tensors = tensors.model, Tensors(layout(tensors))
        tensors.model = model
    return tensors


def renamed(rules):
    """A layout: regular expressions and their replacements, applied in turn to every name."""

    def rename(name):
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        return name

    return lambda tensors: {rename(name): tensor for name, tensor in tensors.items()}


def prefixed(prefix):
    return renamed({"^": prefix})


def without(pattern):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if not re.search(pattern, name)}


def as_saved(tensors):
    """A layout: what `save_pretrained` writes, which for many families is the makers' names and fused tensors."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(tensors.model, dict(tensors))
