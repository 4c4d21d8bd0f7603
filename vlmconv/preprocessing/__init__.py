"""Reshapes an image as the model's processor does, so that the runtime's own preprocessing leaves it alone."""
