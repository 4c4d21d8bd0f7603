"""llama.cpp's multimodal runtime, driven in a child process because it aborts on bad files. Imports no torch."""

from vlmconv.runtime.libmtmd.client import Mtmd

__all__ = ["Mtmd"]
