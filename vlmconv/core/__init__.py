"""What every other package uses: errors, messages, lazy tensors, settings, and the registry of models."""
