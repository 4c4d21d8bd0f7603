"""Faults to put into a file, each with the place that `verify` must name: a diagnosis, a block, and a word."""

import re
from collections import UserDict
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from unittest.mock import patch

import numpy as np

from testkit.harness.editing import swap
from vlmconv.core.tensor import Tensor, constant
from vlmconv.mmproj.metadata import boolean, f32, f32s, u32


class _Arrays(UserDict):
    def __getitem__(self, name):
        if isinstance(self.data[name], Tensor):
            self.data[name] = self.data[name].numpy().copy()
        return self.data[name]


@contextmanager
def faulty_converter(edit):
    """Every conversion has this fault, the fresh one that `verify` compares with included."""
    planning = import_module("vlmconv.pipeline.planning")
    right = planning.draft_file

    def draft_file(*args):
        draft = right(*args)
        metadata, tensors = dict(draft.metadata), _Arrays(draft.tensors)
        edit(metadata, tensors)
        edited = {
            name: each if isinstance(each, Tensor) else constant(each, name) for name, each in tensors.data.items()
        }
        return replace(draft, metadata=metadata, tensors=edited)

    with patch.object(planning, "draft_file", draft_file):
        yield


def zero(name):
    return lambda _, tensors: tensors[name].fill(0)


def mean_as_std(metadata, _):
    metadata["clip.vision.image_std"] = metadata["clip.vision.image_mean"]


def drop_block(dropped):
    def edit(metadata, tensors):
        count = metadata["clip.vision.block_count"].value - 1
        metadata["clip.vision.block_count"] = u32(count)
        for name in [name for name in tensors if name.startswith(f"v.blk.{dropped}.")]:
            for block in range(dropped, count + 1):
                here, above = (re.sub(r"\d+", str(number), name, count=1) for number in (block, block + 1))
                tensors[here] = tensors.get(above)
            del tensors[here]

    return edit


def shift_positions(_, tensors):
    name = "v.position_embd.weight" if tensors["v.position_embd.weight"].any() else "v.patch_embd.bias"
    tensors[name] = np.roll(tensors[name], 1, axis=-2)


def quick_gelu(metadata, _):
    metadata["clip.use_gelu"] = boolean(False)


def silu(metadata, _):
    metadata.update({"clip.use_gelu": boolean(False), "clip.use_silu": boolean(True)})


def scale_projector(_, tensors):
    tensors[max(name for name in tensors if name.startswith("mm."))] *= 1.02


FAULTS = {
    "Q and K swapped": (swap("v.blk.1.attn_q.weight", "v.blk.1.attn_k.weight"), "block", 1, "attention tensors"),
    "a bias zeroed": (zero("v.blk.2.ffn_up.bias"), "block", 2, "feed-forward tensors"),
    "the mean written as the std": (mean_as_std, "preprocessing", None, "image_std"),
    "a middle block dropped": (drop_block(1), "block", 1, "layer 1"),
    "the last block dropped": (drop_block(2), "block", 2, "missing"),
    "a shifted position table": (shift_positions, "embeddings", None, "position table"),
    "no activation flag": (quick_gelu, "block", 0, "activation"),
    "the other activation flag": (silu, "block", 0, "activation"),
    "a projector off by 2%": (scale_projector, "projector", None, "projector"),
}


def other_gelu(metadata, _):
    metadata["clip.use_gelu"] = boolean("clip.use_gelu" not in metadata)


def shift_mean(metadata, _):
    metadata["clip.vision.image_mean"] = f32s(value + 0.015 for value in metadata["clip.vision.image_mean"].value)


def tenfold_epsilon(metadata, _):
    (key,) = (key for key in metadata if key.endswith("layer_norm_epsilon"))
    metadata[key] = f32(10 * metadata[key].value)


def lower(key, by):
    return lambda metadata, _: metadata.update({key: u32(metadata[key].value - by)})


def small_faults(file):
    """Faults that rounding hides, of those that this file can have: each with its diagnosis, block and a word."""
    prefix = "v" if "clip.has_vision_encoder" in file.metadata else "a"
    bias, first, second = (f"{prefix}.blk.2.{name}" for name in ("attn_out.bias", "ln1.weight", "ln2.weight"))
    faults = {
        "ten times the epsilon": (tenfold_epsilon, "block", 0, "layer_norm_epsilon"),
        "a zeroed bias": (zero(bias), "block", 2, bias),
        "swapped norms": (swap(first, second), "block", 2, f"{prefix}.blk.2.ln"),
    }
    if prefix == "v":  # The graphs for audio fix the activation.
        faults["the wrong activation"] = (other_gelu, "block", 0, "clip.use_gelu")
        faults["a mean off by 0.015"] = (shift_mean, "preprocessing", None, "image_mean")
    for key, by in (("preproc_max_tiles", 1), ("preproc_image_size", 4), ("image_max_pixels", 5000)):
        if f"clip.vision.{key}" in file.metadata:
            faults["a lowered limit"] = (lower(f"clip.vision.{key}", by), "preprocessing", None, key)
    return faults
