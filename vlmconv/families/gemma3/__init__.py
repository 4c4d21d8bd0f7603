"""Gemma 3 and MedGemma."""
