"""The bases of references that several families share."""
