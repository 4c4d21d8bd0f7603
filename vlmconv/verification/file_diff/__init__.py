"""Compares a file with vlmconv's own fresh conversion. This finds damage, but never a fault of the converter."""
