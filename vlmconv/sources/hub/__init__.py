"""Repositories on the Hugging Face Hub. Importing this loads huggingface_hub, so only a hub id does."""

from vlmconv.sources.hub.repository import open_repository

__all__ = ["open_repository"]
