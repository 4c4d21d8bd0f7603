"""Runs the projector types that llama.cpp has no graph for, in PyTorch, from a file's keys and tensors alone."""
