"""PEFT LoRA adapters, merged into the weights as these are read."""

from vlmconv.sources.lora.adapter import ADAPTER_CONFIG, Adapter, open_adapter
from vlmconv.sources.lora.source import Merged

__all__ = ["ADAPTER_CONFIG", "Adapter", "Merged", "open_adapter"]
