"""Kimi-K2.5, in Moonshot's layout and in transformers'."""
