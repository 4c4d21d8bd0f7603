"""Benchmarks, examples and build helpers. Run them from the repository root: python -m tools.NAME --help."""
