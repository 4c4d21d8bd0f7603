"""Checkpoints whose weights are stored as integers or 8-bit floats."""

from vlmconv.sources.quantized.source import Dequantized

__all__ = ["Dequantized"]
