"""Compares a file, run in llama.cpp, with the original model, layer by layer."""
