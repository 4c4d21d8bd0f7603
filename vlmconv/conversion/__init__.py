"""From a checkpoint to a checked draft of its mmproj: name tables, converter hooks, the registry."""
