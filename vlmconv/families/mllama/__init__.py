"""Llama 3.2 Vision, under the tensor names that Ollama gives it."""
