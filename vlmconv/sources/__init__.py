"""Configs and lazy tensors from a folder, the hub, a pickle or memory."""

from vlmconv.sources.checkpoint import Checkpoint
from vlmconv.sources.downloads import keep_downloads
from vlmconv.sources.history import Grid, is_adapted, source_grid
from vlmconv.sources.locate import is_hub_id, is_known_hub_id
from vlmconv.sources.opening import Source, open_checkpoint
from vlmconv.sources.text_model import is_tied, text_section, text_settings, text_tables

__all__ = [
    "Checkpoint",
    "Grid",
    "Source",
    "is_adapted",
    "is_hub_id",
    "is_known_hub_id",
    "is_tied",
    "keep_downloads",
    "open_checkpoint",
    "source_grid",
    "text_section",
    "text_settings",
    "text_tables",
]
