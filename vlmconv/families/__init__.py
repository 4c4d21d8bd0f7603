"""A package for each family: its declaration, its converters, its references, and any network for PyTorch."""
