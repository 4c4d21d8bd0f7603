"""Configs and lazy tensors from a folder, the hub, a pickle or memory."""

from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.sources.locate import is_hub_id
from vlmconv.sources.opening import Source, open_checkpoint

__all__ = ["Checkpoint", "Source", "is_hub_id", "open_checkpoint"]
