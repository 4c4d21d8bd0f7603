"""PEFT LoRA adapters, merged into the weights as these are read."""

from vlmconv.sources.checkpoint import Adapter
from vlmconv.sources.lora.adapter import ADAPTER_CONFIG, open_adapter
from vlmconv.sources.lora.source import EXPORT_ADVICE, Identity, Merged

__all__ = ["ADAPTER_CONFIG", "EXPORT_ADVICE", "Adapter", "Identity", "Merged", "open_adapter"]
