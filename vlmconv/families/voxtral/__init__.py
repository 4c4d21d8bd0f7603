"""Voxtral Mini and Small."""
