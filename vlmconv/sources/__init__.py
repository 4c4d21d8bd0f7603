"""Configs and lazy tensors from a folder, the hub, a pickle or memory."""
