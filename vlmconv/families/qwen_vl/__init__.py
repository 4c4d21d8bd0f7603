"""Qwen-VL and Qwen-VL-Chat, which came before Qwen2-VL."""

from vlmconv.core.declaration import Model

QWEN_VL = Model("Qwen-VL", ["QWenLMHeadModel"], ["qwen"], ["Qwen/Qwen-VL-Chat"])
