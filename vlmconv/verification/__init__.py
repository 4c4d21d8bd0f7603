"""Running an mmproj file and the original model on one input, and explaining any gap between them."""
