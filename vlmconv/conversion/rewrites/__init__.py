"""Exact changes to an encoder's keys and tensors that several families share. Each streams or holds one tensor."""
