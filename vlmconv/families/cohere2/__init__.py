"""Cohere2 Vision: Command A Vision and its successors."""
