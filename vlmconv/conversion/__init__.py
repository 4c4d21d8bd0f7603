"""From a checkpoint to the checked keys and tensors of its mmproj: name tables, converter hooks and workarounds."""
