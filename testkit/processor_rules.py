"""Sizing rules of the image processors that transformers has only for torchvision."""

import ast
import collections
import itertools
import math
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers


def functions_of(model_type):
    """The module's plain functions, defined without running its imports."""
    path = Path(transformers.__file__).parent / "models" / model_type / f"image_processing_{model_type}.py"
    functions = [ast.unparse(node) for node in ast.parse(path.read_text()).body if isinstance(node, ast.FunctionDef)]
    scope = {"math": math, "torch": torch, "defaultdict": collections.defaultdict, "lru_cache": lambda **_: lambda f: f}
    scope["itertools"] = itertools
    exec("\n".join(["from __future__ import annotations", *functions]), scope)
    return SimpleNamespace(**scope)
