"""Generates InternVL checkpoints of any size in OpenGVLab's layout, without torch."""

import json
import struct
import zlib
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

PROCESSOR = {"image_mean": [0.41, 0.52, 0.63], "image_std": [0.24, 0.35, 0.46], "resample": 3}

_POOL = 1 << 21


@dataclass(frozen=True)
class Synthetic:
    width: int = 64
    heads: int = 4
    ffn: int = 96
    blocks: int = 2
    image_size: int = 56
    patch_size: int = 14
    text_width: int = 160

    def config(self) -> dict[str, Any]:
        return {
            "architectures": ["InternVLChatModel"],
            "model_type": "internvl_chat",
            "downsample_ratio": 0.5,
            "ps_version": "v2",
            "select_layer": -1,
            "dynamic_image_size": True,
            "use_thumbnail": True,
            "min_dynamic_patch": 1,
            "max_dynamic_patch": 6,
            "llm_config": {"architectures": ["Qwen2ForCausalLM"], "hidden_size": self.text_width},
            "vision_config": {
                "architectures": ["InternVisionModel"],
                "hidden_size": self.width,
                "num_attention_heads": self.heads,
                "intermediate_size": self.ffn,
                "num_hidden_layers": self.blocks,
                "image_size": self.image_size,
                "patch_size": self.patch_size,
                "hidden_act": "gelu",
                "layer_norm_eps": 1e-6,
                "norm_type": "layer_norm",
                "qkv_bias": True,
                "qk_normalization": False,
            },
        }

    def shapes(self) -> dict[str, tuple[int, ...]]:
        width, patch = self.width, self.patch_size
        shapes: dict[str, tuple[int, ...]] = {
            "vision_model.embeddings.class_embedding": (1, 1, width),
            "vision_model.embeddings.position_embedding": (1, (self.image_size // patch) ** 2 + 1, width),
        }
        modules: dict[str, tuple[int, ...]] = {
            "vision_model.embeddings.patch_embedding": (width, 3, patch, patch),
            "mlp1.0": (4 * width,),
            "mlp1.1": (self.text_width, 4 * width),
            "mlp1.3": (self.text_width, self.text_width),
        }
        for index in range(self.blocks):
            block = f"vision_model.encoder.layers.{index}"
            shapes |= {f"{block}.ls1": (width,), f"{block}.ls2": (width,)}
            modules |= {f"{block}.norm1": (width,), f"{block}.norm2": (width,)}
            modules |= {f"{block}.attn.qkv": (3 * width, width), f"{block}.attn.proj": (width, width)}
            modules |= {f"{block}.mlp.fc1": (self.ffn, width), f"{block}.mlp.fc2": (width, self.ffn)}
        for name, shape in modules.items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        return shapes

    def write(self, folder: Path) -> Path:
        """Save it as BF16, one tensor in memory at a time."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config()))
        (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
        shapes = dict(sorted(self.shapes().items()))
        entries, offset = {}, 0
        for name, shape in shapes.items():
            entries[name] = {
                "dtype": "BF16",
                "shape": shape,
                "data_offsets": [offset, offset := offset + 2 * prod(shape)],
            }
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 8)
        with open(folder / "model.safetensors", "wb") as file:
            file.write(struct.pack("<Q", len(header)) + header)
            for name, shape in shapes.items():
                file.write(bf16_values(name, shape).tobytes())
        return folder


def bf16_values(name: str, shape: tuple[int, ...]) -> NDArray[np.uint16]:
    """Normal weights that depend on the name alone. A large tensor repeats its first two million."""
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(min(prod(shape), _POOL), np.float32)
    return np.resize(((values * np.float32(0.05)).view(np.uint32) >> 16).astype(np.uint16), shape)
