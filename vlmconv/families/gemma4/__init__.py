"""Gemma 4 and EmbeddingGemma 2: the image tower, and the conformer of the variants that hear."""
