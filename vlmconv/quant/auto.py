"""What `--outtype auto` means: the 16-bit type that the model was made to run in.

A model that was trained in BF16 may have activations beyond F16's range, and some GPU back ends sum the products of
F16 weights in F16. So the model's type counts for more than that of the checkpoint.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from vlmconv.mmproj.contents import Draft
from vlmconv.mmproj.types import Role
from vlmconv.quant.policy import type_name

_TOWERS = ("vision_config", "audio_config")
_TEXT_MODELS = ("text_config", "llm_config", "language_config")


def stated_type(config: Mapping[str, Any]) -> str | None:
    """f16 or bf16, if the config says so of the model or its tower. If it is silent on both, the text model counts."""
    models = [config, *_sections([config], ("thinker_config",))]
    stated = _types([*models, *_sections(models, _TOWERS)]) or _types(_sections(models, _TEXT_MODELS))
    return next((name for name in stated if name in ("f16", "bf16")), None)


def auto_type(draft: Draft, roles: Mapping[str, Role]) -> str:
    """BF16 weights stay bf16. Otherwise the config decides, and failing that the weights."""
    matrices = [draft.tensors[name] for name in sorted(roles) if roles[name] is Role.MATRIX]
    stored = [leaf for matrix in matrices for leaf, _, _ in matrix.leaves()]
    sizes: Counter[str] = Counter()
    for leaf in stored:
        sizes[leaf.dtype] += leaf.size
    dtype = max(sorted(sizes), key=sizes.__getitem__, default="F16")
    if dtype == "BF16":
        return "bf16"
    if draft.stated_type or dtype != "F32":
        return draft.stated_type or "f16"
    largest = max((leaf for leaf in stored if leaf.dtype == "F32"), key=lambda leaf: leaf.size)
    is_widened = not (largest.floats(0, min(largest.size, 4096)).view(np.uint32) & 0xFFFF).any()
    return "bf16" if is_widened else "f16"


def _sections(configs: list[Mapping[str, Any]], keys: tuple[str, ...]) -> list[Mapping[str, Any]]:
    return [config[key] for config in configs for key in keys if isinstance(config.get(key), Mapping)]


def _types(configs: list[Mapping[str, Any]]) -> list[str]:
    return [type_name(name) for config in configs if (name := config.get("dtype") or config.get("torch_dtype"))]
