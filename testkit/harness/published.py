"""Checkpoints without weights, made from the configs and tensor lists of real models."""

import json
import math
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from testkit.harness.checkpoints import lay_out, skeleton, write_files
from vlmconv.sources.names import canonical


@dataclass(frozen=True)
class Published:
    """A folder of published files. If it lists its tensors, the checkpoint gets exactly those names."""

    name: str
    #: Functions from the original model's tensors to the stored ones, as for `Tiny.laid_out`.
    layouts: Sequence = ()
    #: Another published folder, which supplies the files that this one lacks.
    borrow: str | None = None
    #: Files to add or replace, and names and shapes of more tensors.
    files: Mapping = field(default_factory=dict)
    extra: Mapping = field(default_factory=dict)
    #: Keyword arguments of `vlmconv.plan`.
    options: Mapping = field(default_factory=dict)
    #: Matches the error, if the model is to be refused.
    refused: str | None = None

    def write(self, published, folder):
        for name in filter(None, (self.borrow, self.name)):
            paths = (path for path in (published / name).glob("*.json") if not path.name.endswith(".index.json"))
            write_files(folder, {path.name: path.read_bytes() for path in paths if "adapter" not in path.name})
        write_files(folder, self.files)
        index = next((published / self.name).glob("*.index.json"), None)
        names = index and json.loads(index.read_text())["weight_map"]
        return write_weightless(folder, self.layouts, self.extra, names)


def weightless(tiny):
    """Writes a `Tiny` without values, which is enough to plan it."""
    return lambda folder: write_weightless(write_files(folder, tiny.files), tiny.layouts, tiny.extra)


def write_weightless(folder, layouts=(), extra=(), names=None):
    """Add a sparse safetensors file to the configs in `folder`. A listed name that no encoder has gets one value."""
    shapes = {name: tuple(tensor.shape) for name, tensor in lay_out(skeleton(folder), layouts).items()} | dict(extra)
    if names:
        known = {canonical(name): shape for name, shape in shapes.items()}
        shapes = {name: known.get(canonical(name), (1,)) for name in names}
    return _write_sparse(folder, shapes)


def write_stand_in(source, folder, change=dict):
    """`source` holds real configs and a `tensors.json` of shapes, in whose names `{0..26}` stands for those numbers."""
    listing = json.loads((source / "tensors.json").read_text())
    write_files(folder, {path.name: path.read_bytes() for path in source.glob("*config.json")})
    if tokens := listing.get("tokens"):
        added = {number: {"content": text} for text, number in tokens.items()}
        write_files(folder, {"tokenizer_config.json": {"added_tokens_decoder": added}})
    shapes = {}
    for name, shape in listing["tensors"].items():
        before, first, last, after = re.fullmatch(r"(.*?)(?:\{(\d+)\.\.(\d+)\}(.*))?", name).groups()
        names = [f"{before}{number}{after}" for number in range(int(first), int(last) + 1)] if first else [name]
        shapes |= dict.fromkeys(names, shape)
    return _write_sparse(folder, change(shapes))


def _write_sparse(folder, shapes):
    header, size = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, size := size + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as stream:
        stream.write(struct.pack("<Q", len(text)) + text)
        stream.truncate(8 + len(text) + size)
    return folder
