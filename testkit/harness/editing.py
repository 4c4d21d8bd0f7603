"""Copies of an mmproj with a fault put in."""

from collections import UserDict

import numpy as np

from vlmconv.core.tensor import constant
from vlmconv.mmproj.contents import Contents, Entry
from vlmconv.mmproj.reader import ALIGNMENT, GgufTensor, read_mmproj
from vlmconv.mmproj.types import F16, F32
from vlmconv.quant.encoding import encode


class _Arrays(UserDict):
    """Decodes a tensor when it is first asked for. The others keep their bytes."""

    def __getitem__(self, name):
        if isinstance(self.data[name], GgufTensor):
            self.data[name] = self.data[name].numpy().copy()
        return self.data[name]


def edited(file, out, edit):
    """Write `file` to `out` after `edit(metadata, tensors)` has changed those dicts. Tensors are float32 arrays."""
    original = read_mmproj(file)
    metadata, tensors = dict(original.metadata), _Arrays(original.tensors)
    edit(metadata, tensors)
    types = {name: tensor.type for name, tensor in original.tensors.items()}
    entries = [
        Entry(name, types.get(name, F32), "", values if isinstance(values, GgufTensor) else constant(values, name))
        for name, values in tensors.data.items()
    ]
    contents = Contents.of(metadata, entries)
    parts = [_stored(entry).tobytes() for entry in contents.entries]
    with open(out, "wb") as stream:
        stream.writelines([contents.header(), *(part + bytes(-len(part) % ALIGNMENT) for part in parts)])
    return out


def _stored(entry):
    if isinstance(entry.tensor, GgufTensor):
        return entry.tensor.raw(0, entry.tensor.size)
    if entry.type in (F32, F16):  # Also values that are not finite.
        return entry.tensor.numpy().astype(np.float16 if entry.type == F16 else np.float32)
    return encode(entry.tensor.numpy(), "F32", entry.type)


def swap(first, second):
    def edit(_, tensors):
        tensors[first], tensors[second] = tensors[second], tensors[first]

    return edit
