"""Which type each tensor gets and why, and the encoders for those types."""
