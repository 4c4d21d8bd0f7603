"""The vision encoders of Qwen2-VL and its successors, and of the Omni models."""
