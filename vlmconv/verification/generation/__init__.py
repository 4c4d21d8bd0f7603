"""Compares the answers of an mmproj and its text model in llama.cpp with those of the whole original model."""
