"""Copies of an mmproj with a fault put in."""

import numpy as np

from vlmconv.mmproj.contents import Contents, Entry
from vlmconv.mmproj.reader import ALIGNMENT, read_mmproj
from vlmconv.mmproj.types import F16, F32
from vlmconv.tensor import constant


def edited(file, out, edit):
    """Write `file` to `out` after `edit(metadata, tensors)` has changed those dicts. Tensors are float32 arrays."""
    original = read_mmproj(file)
    metadata = dict(original.metadata)
    tensors = {name: tensor.numpy().copy() for name, tensor in original.tensors.items()}
    edit(metadata, tensors)
    halves = {name for name, tensor in original.tensors.items() if tensor.type == F16}
    entries = [Entry(name, F16 if name in halves else F32, "", constant(v, name)) for name, v in tensors.items()]
    contents = Contents.of(metadata, entries)
    with open(out, "wb") as stream:
        stream.write(contents.header())
        for entry in contents.entries:
            data = tensors[entry.name].astype(np.float16 if entry.type == F16 else np.float32).tobytes()
            stream.write(data + bytes(-len(data) % ALIGNMENT))
    return out


def swap(first, second):
    def edit(_, tensors):
        tensors[first], tensors[second] = tensors[second], tensors[first]

    return edit
