"""Qwen-VL and Qwen-VL-Chat, which came before Qwen2-VL."""
