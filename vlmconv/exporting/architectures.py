"""The text architectures that take a LoRA GGUF, and where llama.cpp keeps each module's rows and columns.

A module is listed only if a test shows that llama.cpp applies its LoRA. The runtime loads a LoRA for any matrix, and
ignores it where its graph multiplies without looking for one, as for Gemma 4's `per_layer_model_projection`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from vlmconv.exporting.text_model import TextModel
from vlmconv.tensor import Array


@dataclass(frozen=True)
class Share:
    """What one GGUF matrix takes from a module: these rows and columns, in this order. None stands for all."""

    rows: Array | None = None
    columns: Array | None = None
    #: The matrix within the block, where `gguf`'s name map does not know it.
    matrix: str | None = None


#: From the text model and a module's numbers of rows and columns. Raises ValueError if they contradict each other.
Layout = Callable[[TextModel, int, int], list[Share]]


@dataclass(frozen=True)
class Architecture:
    #: The `model_type` of the text configs that convert to it, without `_text`.
    model_types: tuple[str, ...]
    #: By their names within a block.
    modules: Mapping[str, Layout]


def as_stored(model: TextModel, rows: int, columns: int) -> list[Share]:
    return [Share()]


def _paired(rows: Array, heads: int) -> Array:
    """llama.cpp's Llama rotates neighbours, where transformers rotates the halves of a head against each other."""
    return rows.reshape(heads, 2, -1).transpose(0, 2, 1).reshape(-1)


def _heads(model: TextModel) -> tuple[int, int]:
    """Of queries, and of keys."""
    has_own = model.get(f"{model.architecture}.attention.head_count_kv", "UINT32")
    return model.number("attention.head_count"), has_own or model.number("attention.head_count")


def _queries(model: TextModel, rows: int, columns: int) -> list[Share]:
    return [Share(_paired(np.arange(rows), _heads(model)[0]))]


def _keys(model: TextModel, rows: int, columns: int) -> list[Share]:
    return [Share(_paired(np.arange(rows), _heads(model)[1]))]


def _grouped_qkv(model: TextModel, rows: int, columns: int) -> list[Share]:
    """InternLM2 stores, for each key head in turn, its query heads, the key head and the value head."""
    heads, groups = _heads(model)
    grouped = np.arange(rows).reshape(groups, heads // groups + 2, -1)
    return [
        Share(_paired(grouped[:, :-2], heads), matrix="attn_q"),
        Share(_paired(grouped[:, -2], groups), matrix="attn_k"),
        Share(grouped[:, -1].reshape(-1), matrix="attn_v"),
    ]


def _tiled(model: TextModel, size: int) -> Array:
    """In linear attention, transformers keeps the value heads of a key head together, and llama.cpp deals them out."""
    key_heads, value_heads = model.number("ssm.group_count"), model.number("ssm.time_step_rank")
    return np.arange(size).reshape(key_heads, value_heads // key_heads, -1).transpose(1, 0, 2).reshape(-1)


def _value_rows(model: TextModel, rows: int, columns: int) -> list[Share]:
    return [Share(_tiled(model, rows))]


def _value_columns(model: TextModel, rows: int, columns: int) -> list[Share]:
    return [Share(columns=_tiled(model, columns))]


def _value_rows_last(model: TextModel, rows: int, columns: int) -> list[Share]:
    before = 2 * model.number("ssm.group_count") * model.number("ssm.state_size")
    return [Share(np.concatenate([np.arange(before), before + _tiled(model, rows - before)]))]


def _plain(*names: str) -> dict[str, Layout]:
    return dict.fromkeys(names, as_stored)


_ATTENTION = _plain(*(f"self_attn.{part}_proj" for part in "qkvo"))
_DENSE = _ATTENTION | _plain("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
_LLAMA = _DENSE | {"self_attn.q_proj": _queries, "self_attn.k_proj": _keys}
_LINEAR_ATTENTION: dict[str, Layout] = {
    "linear_attn.in_proj_qkv": _value_rows_last,
    "linear_attn.in_proj_z": _value_rows,
    "linear_attn.in_proj_a": _value_rows,
    "linear_attn.in_proj_b": _value_rows,
    "linear_attn.out_proj": _value_columns,
}
_SHARED_EXPERT = _plain(
    "mlp.shared_expert_gate", *(f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down"))
)
_INTERNLM2 = _plain("attention.wo", *(f"feed_forward.w{part}" for part in "123")) | {"attention.wqkv": _grouped_qkv}

#: By `general.architecture`.
ARCHITECTURES = {
    "llama": Architecture(("llama", "mistral"), _LLAMA),
    "mistral3": Architecture(("mistral", "ministral3"), _LLAMA),
    "internlm2": Architecture(("internlm2",), _INTERNLM2),
    "phi3": Architecture(
        ("phi3",), _plain("self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj")
    ),
    "qwen2": Architecture(("qwen2",), _DENSE),
    "qwen2vl": Architecture(("qwen2_vl", "qwen2_5_vl"), _DENSE),
    "qwen3": Architecture(("qwen3",), _DENSE),
    "qwen3moe": Architecture(("qwen3_moe",), _ATTENTION),
    "qwen3vl": Architecture(("qwen3_vl",), _DENSE),
    "qwen3vlmoe": Architecture(("qwen3_vl_moe",), _ATTENTION),
    "qwen35": Architecture(("qwen3_5",), _DENSE | _LINEAR_ATTENTION),
    "qwen35moe": Architecture(("qwen3_5_moe",), _ATTENTION | _LINEAR_ATTENTION | _SHARED_EXPERT),
    "gemma3": Architecture(("gemma3",), _DENSE),
    "gemma4": Architecture(
        ("gemma4", "gemma4_unified"), _DENSE | _plain("per_layer_input_gate", "per_layer_projection", "router.proj")
    ),
}

#: Matrices that a converter may have stacked into one: its name, and how many parts of the same size follow in it.
#: None stands for the first part.
STACKED = {
    "attn_q": ("attn_qkv", None),
    "attn_k": ("attn_qkv", 1),
    "attn_v": ("attn_qkv", 0),
    "attn_qkv": ("attn_qkv_gate", None),
    "attn_gate": ("attn_qkv_gate", 0),
    "ssm_beta": ("ssm_beta_alpha", None),
    "ssm_alpha": ("ssm_beta_alpha", 0),
}
