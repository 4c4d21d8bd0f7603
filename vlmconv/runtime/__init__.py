"""Computes embeddings from an mmproj file alone: in libmtmd, or in PyTorch where llama.cpp has no graph."""
