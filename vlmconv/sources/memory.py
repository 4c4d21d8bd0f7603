"""A state dict, a transformers model or a PEFT model, presented as the folder that saving it would give."""

import json
import re
from collections.abc import Collection, Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np

from vlmconv.core.errors import UsageError
from vlmconv.core.tensor import Bytes
from vlmconv.core.text import quoted
from vlmconv.sources.checkpoint import Adapter
from vlmconv.sources.discovery import CONFIG, Discovery
from vlmconv.sources.documents import NESTED, SHARED
from vlmconv.sources.files import Files
from vlmconv.sources.lora.adapter import Lora, is_adapter_tensor
from vlmconv.sources.stored_checkpoint import StoredCheckpoint
from vlmconv.sources.torch_tensor import held_tensors

_PEFT_WRAPPERS = re.compile(r"(?<=\.)(?:(?:token_adapter\.)?base_layer|original_module)\.")


class _HeldFiles(Files):
    """Settings go through JSON, so that they are read exactly as from disk."""

    def __init__(self, label: str, documents: Mapping[str, Any]) -> None:
        self.label, self.name = label, "model"
        self._contents = {
            file: data if isinstance(data, bytes) else json.dumps(data, default=_plain).encode()
            for file, data in documents.items()
        }

    @property
    def names(self) -> Collection[str]:
        return self._contents

    def size(self, file: str) -> int:
        return len(self._contents[file])

    def read(self, file: str, start: int, stop: int) -> Bytes:
        return np.frombuffer(self._contents[file][start:stop], np.uint8)


def hold(source: Any, config: Any, processor: Any) -> tuple[StoredCheckpoint, list[Adapter]]:
    """The checkpoint, and the adapters that are active in it and not yet merged. Nothing is copied or changed."""
    adapters: list[Adapter] = []
    documents = _processor_documents(processor)
    if config is not None:
        documents[CONFIG] = _settings(config, "config")
    if isinstance(source, Mapping):
        label, state = "the state dict", source
    elif callable(getattr(source, "state_dict", None)):
        model = _unwrapped(source)
        adapters = _adapters(model)
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
        label, state = f"the {type(model).__name__} in memory", _base_state(model)
        if hasattr(generation := getattr(model, "generation_config", None), "to_diff_dict"):
            documents["generation_config.json"] = generation.to_diff_dict()  # type: ignore[union-attr]
        if config is None and hasattr(model, "config"):
            documents[CONFIG] = _settings(model.config, "the model's config")
            documents[CONFIG]["architectures"] = documents[CONFIG].get("architectures") or [type(model).__name__]
    else:
        raise UsageError(f"the source must be a path, a hub id, a state dict or a model, not {quoted(type(source))}")
    return StoredCheckpoint(_HeldFiles(label, documents), Discovery(), held_tensors(state, label)), adapters


def _unwrapped(model: Any) -> Any:
    """Without the shells of torch.compile and of data-parallel training."""
    while len(children := getattr(model, "_modules", {})) == 1 and children.keys() & {"_orig_mod", "module"}:
        [model] = children.values()
    return model


def _base_state(model: Any) -> Mapping[str, Any]:
    state = model.state_dict()
    if getattr(model, "peft_config", None):
        state = {
            plain: values
            for name, values in state.items()
            if not is_adapter_tensor(plain := _PEFT_WRAPPERS.sub("", name))
        }
    if not hasattr(model, "save_pretrained") or not find_spec("transformers.core_model_loading"):  # New in version 5.
        return dict(state)
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, state))  # Some models rename or fuse tensors as they load.


def _adapters(model: Any) -> list[Adapter]:
    if not getattr(model, "peft_config", None):
        return []
    from peft import get_peft_model_state_dict

    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    merged = {name for module in model.modules() for name in vars(module).get("merged_adapters", ())}
    adapters: list[Adapter] = []
    for name in active:
        label = f"the adapter {quoted(name)}"
        state = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
        if name in merged:  # Its sum is in the base weights, but the modules that it holds whole are not.
            state = {key: values for key, values in state.items() if not is_adapter_tensor(key)}
        if state:
            held = StoredCheckpoint(_HeldFiles(label, {}), Discovery(), held_tensors(state, label))
            adapters.append(Lora(held, model.peft_config[name].to_dict()))
    return adapters


def _processor_documents(processor: Any) -> dict[str, Any]:
    if processor is None:
        return {}
    settings = _settings(processor, "processor")
    is_nested = any(
        key.endswith(("_processor", "_extractor")) and isinstance(settings[key], Mapping) for key in settings
    )
    documents: dict[str, Any] = {NESTED if is_nested else SHARED: settings}
    tokenizer: Any = getattr(processor, "tokenizer", None)
    if hasattr(tokenizer, "backend_tokenizer"):
        documents["tokenizer.json"] = tokenizer.backend_tokenizer.to_str().encode()
    elif hasattr(tokenizer, "get_vocab"):
        documents["vocab.json"] = tokenizer.get_vocab()
    if hasattr(tokenizer, "special_tokens_map"):
        documents["tokenizer_config.json"] = dict(tokenizer.special_tokens_map)
    template = getattr(processor, "chat_template", None) or getattr(tokenizer, "chat_template", None)
    if isinstance(template := template.get("default") if isinstance(template, Mapping) else template, str):
        documents["chat_template.jinja"] = template.encode()
    return documents


def _settings(value: Any, what: str) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if not callable(getattr(value, "to_dict", None)):
        raise UsageError(f"{what} must be a dict or a transformers object, not {quoted(type(value))}")
    return dict(value.to_dict())


def _plain(value: Any) -> Any:
    """What JSON has no form for: arrays, nested configs, sets and dtypes."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if isinstance(value, Mapping):
        return dict(value)
    return sorted(value) if isinstance(value, set) else str(value).removeprefix("torch.")
