"""Small checkpoints that belong to no family, and ways to look at them."""

import json

import numpy as np
from safetensors.numpy import save_file

from vlmconv.core.findings import Findings

CONFIG = {"architectures": ["Toy"], "vision_config": {"hidden_size": 8, "image_size": 28}}
ROOTS = ("visual", "projector")
INDEX = "model.safetensors.index.json"
FC = "base_model.model.visual.blocks.0.fc"
SHAPES = {
    "visual.patch.weight": (8, 3, 2, 2),
    "visual.blocks.0.fc.weight": (6, 8),
    "visual.blocks.0.fc.bias": (6,),
    "projector.weight": (5, 6),
    "embed_tokens.weight": (11, 5),
    "layers.0.fc.weight": (5, 5),
}


def weights(seed=0, shapes=SHAPES):
    random = np.random.default_rng(seed)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def write_json(path, data):
    path.write_text(json.dumps(data), encoding="utf-8")


def save(folder, tensors=None, config=CONFIG, file="model.safetensors", metadata=None):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights() if tensors is None else tensors, folder / file, metadata)
    if config is not None:
        write_json(folder / "config.json", config)
    return folder


def save_sharded(folder, tensors=None, count=3, config=CONFIG):
    """Neighbours share a shard, so with the default tensors and count the last shard holds only text weights."""
    items = list((weights() if tensors is None else tensors).items())
    step, index = -(-len(items) // count), {}
    for number in range(count):
        part, file = dict(items[number * step :][:step]), f"model-{number + 1:05}-of-{count:05}.safetensors"
        save(folder, part, config, file)
        index |= dict.fromkeys(part, file)
    write_json(folder / INDEX, {"weight_map": index})
    return folder


def adapter(folder, shapes=None, **config):
    shapes = shapes or {f"{FC}.lora_A.weight": (2, 8), f"{FC}.lora_B.weight": (6, 2)}
    save(folder, weights(5, shapes), None, "adapter_model.safetensors")
    write_json(folder / "adapter_config.json", {"peft_type": "LORA", "r": 2, "lora_alpha": 3} | config)
    return folder


def raw_safetensors(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def tower_names(tensors, roots=ROOTS):
    return [name for name in tensors if name.split(".")[0] in roots]


def assert_tower(checkpoint, expected=None):
    expected = weights() if expected is None else expected
    assert sorted(tower_names(checkpoint.tensors)) == sorted(tower_names(expected))
    for name in tower_names(expected):
        np.testing.assert_array_equal(checkpoint.tensors[name].numpy(), expected[name], strict=True)


def review(checkpoint, roots=ROOTS):
    """What a conversion of the tower would report."""
    findings, used = Findings(), tower_names(checkpoint.tensors, roots)
    for name in used:
        checkpoint.tensors[name]
    checkpoint.review(used, roots, findings)
    return findings


def review_text(checkpoint):
    """What an export of the text model would report."""
    checkpoint.review_text(None, findings := Findings())
    return findings


def in_pieces(tensor, step):
    return np.concatenate([tensor.floats(at, min(at + step, tensor.size)) for at in range(0, tensor.size, step)])
