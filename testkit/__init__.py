"""Generated checkpoints, and the checks that all families share. Both `tests` and `tools` build on it."""
