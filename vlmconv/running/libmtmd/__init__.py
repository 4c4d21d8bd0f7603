"""llama.cpp's multimodal runtime, driven in a child process because it aborts on bad files. Imports no torch."""

from vlmconv.running.libmtmd.client import Mtmd

__all__ = ["Mtmd"]
