"""The `general.*` and provenance keys: where a file came from, without anything private."""
