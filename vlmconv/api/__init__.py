"""The public functions, one module each. They return typed results, and never print or exit."""
