"""Kanana-1.5-V."""
