"""Reproducible builds: the manifest, its lock file, and the commands that work on both."""
